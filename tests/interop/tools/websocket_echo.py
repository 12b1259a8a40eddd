"""Usage: websocket_echo.py [HOST]

Without HOST, runs an echo server on loopback and prints its port. With HOST, sends messages to that server and prints
whether each came back intact.
"""

import os
import sys

from websockets.sync.client import connect
from websockets.sync.server import ServerConnection, serve


def echo_messages(connection: ServerConnection) -> None:
    for message in connection:
        connection.send(message)


def run_server() -> None:
    with serve(echo_messages, "127.0.0.1", 0, max_size=None) as server:
        print(server.socket.getsockname()[1], flush=True)
        server.serve_forever()


def run_client(host: str) -> None:
    with connect(f"wss://{host}/", max_size=None) as connection:
        for name, message in [("text", "héllo"), ("megabyte", os.urandom(1 << 20))]:
            connection.send(message)
            print(name, connection.recv() == message)
        print("ping", connection.ping().wait(30))
    print("closed", connection.close_code)


if __name__ == "__main__":
    if sys.argv[1:]:
        run_client(sys.argv[1])
    else:
        run_server()
