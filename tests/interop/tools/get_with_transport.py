"""Usage: get_with_transport.py httpx|httpx2|aiohttp URL

Prints the response body, fetched with a client that does not read the proxy variables.
"""

import asyncio
import importlib
import sys


async def get_body(library_name: str, url: str) -> str:
    library = importlib.import_module(library_name)
    if library_name == "aiohttp":
        async with library.ClientSession() as session, session.get(url) as response:
            return await response.text()
    async with library.AsyncClient(transport=library.AsyncHTTPTransport()) as client:
        return (await client.get(url)).text


print(asyncio.run(get_body(*sys.argv[1:])))
