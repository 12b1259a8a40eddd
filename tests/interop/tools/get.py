"""Usage: get.py requests|httpx|urlopen URL

Prints the body, fetched with that library's defaults.
"""

import ssl
import sys
from urllib.request import urlopen

import httpx
import requests


def get_body(library: str, url: str) -> str:
    if library == "urlopen":
        assert ssl.create_default_context().verify_flags & ssl.VERIFY_X509_STRICT, "VERIFY_X509_STRICT is not set"
        with urlopen(url) as response:
            return response.read().decode()
    with {"requests": requests.Session, "httpx": httpx.Client}[library]() as client:
        return client.get(url).text


if __name__ == "__main__":
    print(get_body(*sys.argv[1:]))
