"""Serves the Anthropic and OpenAI APIs on loopback, with gzip. Each response has different token counts."""

import itertools
import json
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

Json = dict[str, Any]
# A response body, and the events that replace it when streaming.
MockResponse = tuple[Json, list[Json]]
WORDS = ["It says ", '"usage": {"output_tokens": 1}', " here."]
TEXT = "".join(WORDS)
CALL_NUMBERS = itertools.count(1)


def build_message(model: str, scale: int) -> MockResponse:
    usage = {
        "input_tokens": 100 * scale,
        "cache_read_input_tokens": 1000 * scale,
        "cache_creation_input_tokens": 50 * scale,
        "output_tokens": 7 * scale,
    }
    common_fields = {"id": "msg_1", "type": "message", "role": "assistant", "model": f"{model}-20251001"}
    deltas = [{"type": "text_delta", "text": word} for word in WORDS]
    return {**common_fields, "content": [{"type": "text", "text": TEXT}], "stop_reason": "end_turn", "usage": usage}, [
        {"type": "message_start", "message": {**common_fields, "content": [], "usage": {**usage, "output_tokens": 1}}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "ping"},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 7 * scale}},
        {"type": "message_stop"},
    ]


def build_completion(model: str, scale: int, is_chat: bool) -> MockResponse:
    usage: Json = {"prompt_tokens": 900 * scale, "completion_tokens": 11 * scale, "total_tokens": 911 * scale}
    if model.startswith("deepseek"):
        usage |= {"prompt_cache_hit_tokens": 640 * scale, "prompt_cache_miss_tokens": 260 * scale}
    else:
        usage["prompt_tokens_details"] = {"cached_tokens": 512 * scale, "cache_write_tokens": 128 * scale}

    def build_choice_object(key: str, text: str, object_type: str) -> Json:
        choice = {key: {"role": "assistant", "content": text}} if is_chat else {"text": text}
        choices = [{"index": 0, "finish_reason": "stop", **choice}]
        return {
            "id": "c",
            "object": object_type if is_chat else "text_completion",
            "created": 1,
            "model": model,
            "choices": choices,
        }

    chunks = [{**build_choice_object("delta", word, "chat.completion.chunk"), "usage": None} for word in WORDS]
    usage_chunk = {**chunks[0], "choices": [], "usage": usage}
    return {**build_choice_object("message", TEXT, "chat.completion"), "usage": usage}, [*chunks, usage_chunk]


def build_response(model: str, scale: int) -> MockResponse:
    usage = {
        "input_tokens": 700 * scale,
        "input_tokens_details": {"cached_tokens": 256 * scale, "cache_write_tokens": 64 * scale},
        "output_tokens": 90 * scale,
        "output_tokens_details": {"reasoning_tokens": 80 * scale},
        "total_tokens": 790 * scale,
    }
    content = [{"type": "output_text", "text": TEXT, "annotations": []}]
    common_fields = {"id": "resp_1", "object": "response", "created_at": 1, "model": model}
    body = {**common_fields, "output": [{"type": "message", "role": "assistant", "content": content}], "usage": usage}
    return body, [
        {"type": "response.created", "response": {**common_fields, "output": [], "usage": None}},
        *({"type": "response.output_text.delta", "delta": word} for word in WORDS),
        {"type": "response.completed", "response": body},
    ]


def route_request(path: str, model: str, scale: int) -> MockResponse:
    """Returns the response for `path`, with token counts that are multiplied by `scale`."""
    if path.endswith("/embeddings"):
        data = [{"object": "embedding", "index": 0, "embedding": [0.5] * 1536}]
        return {"data": data, "model": model, "usage": {"prompt_tokens": 300 * scale, "total_tokens": 300 * scale}}, []
    if path.endswith("/completions"):
        return build_completion(model, scale, "/chat/" in path)
    return build_response(model, scale) if path.endswith("/responses") else build_message(model, scale)


class ModelHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        body, events = route_request(self.path, request["model"], next(CALL_NUMBERS))
        fragments = [json.dumps(body, indent=2)]
        if request.get("stream") and self.path.endswith("/completions"):
            include_usage = request.get("stream_options", {}).get("include_usage")
            fragments = [f"data: {json.dumps(event)}\n\n" for event in events if include_usage or not event["usage"]]
            fragments.append("data: [DONE]\n\n")
        elif request.get("stream"):
            fragments = [f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events]

        assert "gzip" in self.headers["accept-encoding"]
        self.send_response(200)
        self.send_header("content-type", "text/event-stream" if request.get("stream") else "application/json")
        self.send_header("content-encoding", "gzip")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        compressor = zlib.compressobj(wbits=31)
        chunks = [
            compressor.compress(fragment.encode()) + compressor.flush(zlib.Z_SYNC_FLUSH) for fragment in fragments
        ]
        for chunk in [*chunks, compressor.flush(), b""]:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))

    def log_message(self, *_: object) -> None:
        pass


server = ThreadingHTTPServer(("127.0.0.1", 0), ModelHandler)
print(server.server_port, flush=True)
server.serve_forever()
