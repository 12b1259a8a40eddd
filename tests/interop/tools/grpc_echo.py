"""Usage: grpc_echo.py [HOST]

Without HOST, serves a bidirectional stream on loopback and prints its port. With HOST, calls that server and prints the
replies and the status.
"""

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue

import grpc


def echo_uppercase(requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
    request_count = 0
    for request in requests:
        request_count += 1
        yield request.upper()
    context.set_trailing_metadata([("heard", str(request_count))])
    context.abort(grpc.StatusCode.NOT_FOUND, "no more")


def run_server() -> None:
    service = grpc.method_handlers_generic_handler(
        "Echo", {"Shout": grpc.stream_stream_rpc_method_handler(echo_uppercase)}
    )
    server = grpc.server(ThreadPoolExecutor(), [service])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    server.wait_for_termination()


def run_client(host: str) -> None:
    request_queue: SimpleQueue[bytes] = SimpleQueue()
    with grpc.secure_channel(f"{host}:443", grpc.ssl_channel_credentials()) as channel:
        call = channel.stream_stream("/Echo/Shout")(iter(request_queue.get, b""))
        # Each message waits for the previous reply, so a proxy that buffers either direction hangs here.
        for message in [b"one", b"two", b"three"]:
            request_queue.put(message)
            print(next(call).decode())
        request_queue.put(b"")
        with suppress(grpc.RpcError):
            next(call, None)
        print(f"status {call.code().value[0]}, {call.details()}, heard {dict(call.trailing_metadata())['heard']}")


if __name__ == "__main__":
    if sys.argv[1:]:
        run_client(sys.argv[1])
    else:
        run_server()
