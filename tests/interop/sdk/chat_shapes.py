"""Usage: chat_shapes.py anthropic|openai REQUEST_JSON

Validates a request from `sentinel chat` against the SDK's types, sends it with the SDK, and prints the reply's text and
token count.
"""

import json
import sys
from typing import Any

from pydantic import TypeAdapter


def validate_request(request_type: type, request: dict[str, Any]) -> None:
    adapter = TypeAdapter(request_type)
    validated = adapter.validate_python(request)
    # Pydantic validates an iterable only when it is consumed, and silently drops unknown keys.
    validated["messages"] = list(validated["messages"])
    assert validated.keys() == request.keys(), request.keys() - validated.keys()


def send_with_anthropic(request: dict[str, Any]) -> tuple[str, int]:
    import anthropic

    validate_request(anthropic.types.message_create_params.MessageCreateParamsStreaming, request)
    del request["stream"]
    with anthropic.Anthropic(_strict_response_validation=True).messages.stream(**request) as stream:
        usage = stream.get_final_message().usage
        return stream.get_final_text(), usage.input_tokens + usage.cache_read_input_tokens + usage.output_tokens


def send_with_openai(request: dict[str, Any]) -> tuple[str, int]:
    import openai
    from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

    validate_request(CompletionCreateParamsStreaming, request)
    chunks = list(openai.OpenAI(_strict_response_validation=True).chat.completions.create(**request))
    text = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
    return text, chunks[-1].usage.total_tokens


send_request = send_with_anthropic if sys.argv[1] == "anthropic" else send_with_openai
print(json.dumps(send_request(json.loads(sys.argv[2]))))
