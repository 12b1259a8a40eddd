"""A loopback server that mocks a Bazaar, a model API, a webhook and an artifact service."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from ledger_fixture import PAYEE, USDC

OFFER = {"scheme": "exact", "network": "eip155:8453", "amount": "10000", "asset": USDC, "payTo": PAYEE}
OFFER_DETAILS = {"maxTimeoutSeconds": 60, "extra": {"name": "USD Coin", "version": "2"}}
CHAT_COMPLETION = {
    "choices": [{"index": 0, "delta": {"content": "Done."}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 10, "completion_tokens": 2},
}


class MockHandler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        """Serves a page of a Bazaar with N listings at /bazaar/N, and a health response at any other path."""
        url = urlsplit(self.path)
        if not url.path.startswith("/bazaar/"):
            return self.send_text(json.dumps({"ok": True, "version": "1"}))
        total = int(url.path.split("/")[2])
        query = parse_qs(url.query)
        offset = int(query.get("offset", ["0"])[0])
        limit = int(query.get("limit", ["100"])[0])
        items = [
            {"resource": f"https://listed-{n}.test/search", "x402Version": 2, "accepts": [OFFER | OFFER_DETAILS]}
            for n in range(offset, min(total, offset + limit))
        ]
        page = {"offset": offset, "limit": limit, "total": total}
        self.send_text(json.dumps({"x402Version": 2, "items": items, "pagination": page}))

    def do_POST(self) -> None:
        """Serves a streamed chat completion, or a success response for the webhook and the artifact service."""
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        if self.path.endswith("/chat/completions"):
            return self.send_text(f"data: {json.dumps(CHAT_COMPLETION)}\n\ndata: [DONE]\n\n", "text/event-stream")
        self.send_text(json.dumps({"ok": True, "report": {}, "cleaned": "YQ=="}))

    def send_text(self, text: str, content_type: str = "application/json") -> None:
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, format: str, *args: object) -> None:
        pass


@contextmanager
def run_mock_server() -> Iterator[str]:
    """Runs the server in a background thread, and yields its base URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
