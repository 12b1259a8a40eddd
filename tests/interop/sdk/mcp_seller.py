"""Usage: mcp_seller.py stdio|sse|json FACILITATOR_URL

An MCP server on the official SDKs, whose tool `weather` costs a cent. Over streamable HTTP it replies with events or
with JSON, and prints its port.
"""

import socket
import sys

import uvicorn
from mcp.server.fastmcp import FastMCP
from mcp.server.transport_security import TransportSecuritySettings
from x402 import ResourceConfig, x402ResourceServer
from x402.http import FacilitatorConfig, HTTPFacilitatorClient
from x402.mcp import create_payment_wrapper
from x402.mechanisms.evm.exact import ExactEvmServerScheme

NETWORK = "eip155:84532"
transport, facilitator_url = sys.argv[1:]

resource_server = x402ResourceServer(HTTPFacilitatorClient(FacilitatorConfig(url=facilitator_url)))
resource_server.register(NETWORK, ExactEvmServerScheme())
resource_server.initialize()
resource_config = ResourceConfig(scheme="exact", network=NETWORK, pay_to="0x" + "11" * 20, price="$0.01")
require_payment = create_payment_wrapper(
    resource_server, accepts=resource_server.build_payment_requirements(resource_config)
)

# Clients use a test host name, which DNS rebinding protection would reject.
transport_security = TransportSecuritySettings(enable_dns_rebinding_protection=False)
server = FastMCP(
    "weather", json_response=transport == "json", transport_security=transport_security, log_level="WARNING"
)


@server.tool()
@require_payment
async def weather(city: str) -> str:
    return f"Sunny in {city}"


@server.tool()
def read_file(path: str) -> str:
    """Returns placeholder text without reading a file. This tool has an output schema."""
    return f"The text of {path}"


if transport == "stdio":
    server.run()
else:
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="warning")).run([listener])
