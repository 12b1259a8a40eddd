"""Usage: mcp_buyer.py COUNT URL | COUNT COMMAND...

Calls the tool `weather` COUNT times concurrently in one session of the official x402 client.
Prints the same JSON object as buyer.py.
"""

import asyncio
import json
import os
import sys

from eth_account import Account
from mcp import ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from x402 import x402Client
from x402.mcp import x402MCPSession
from x402.mechanisms.evm import EthAccountSigner
from x402.mechanisms.evm.exact import ExactEvmScheme


async def main(count: str, target: str, *arguments: str) -> None:
    signed_payments: list[object] = []
    payment_client = x402Client().register("eip155:*", ExactEvmScheme(EthAccountSigner(Account.create())))
    payment_client.on_after_payment_creation(signed_payments.append)
    # The SDK forwards only a few variables such as PATH, so SENTINEL_HOME is set explicitly, as a user would set it.
    environment = {name: value for name, value in os.environ.items() if name == "SENTINEL_HOME"}
    server_parameters = StdioServerParameters(command=target, args=list(arguments), env=environment)
    transport = streamable_http_client(target) if "://" in target else stdio_client(server_parameters)
    async with transport as (read, write, *_), ClientSession(read, write) as mcp_session:
        session = x402MCPSession(mcp_session, payment_client)
        await session.initialize()
        calls = (session.call_tool("weather", {"city": f"city {number}"}) for number in range(int(count)))
        replies = await asyncio.gather(*calls)
        await mcp_session.send_ping()
    results = [{"status": None if reply.is_error else 200, "body": reply.content[0].text} for reply in replies]
    print(json.dumps({"signed": len(signed_payments), "results": results}))


asyncio.run(main(*sys.argv[1:]))
