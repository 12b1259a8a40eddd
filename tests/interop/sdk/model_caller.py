"""Usage: model_caller.py usage|refusals URL

Calls models with the official SDKs, and prints the token usage that they report or the refusal codes that they raise.
"""

import json
import sys
from collections import Counter, defaultdict
from typing import Any

import anthropic
import openai

mode, url = sys.argv[1:]
anthropic_client = anthropic.Anthropic(base_url=url, api_key="throwaway")
openai_client = openai.OpenAI(base_url=f"{url}/v1", api_key="throwaway")
MESSAGES: Any = [{"role": "user", "content": "Hello. " * 30_000}]
ANTHROPIC_REQUEST: Any = {"model": "claude-haiku-4-5", "max_tokens": 64, "messages": MESSAGES}
STREAM_WITH_USAGE: Any = {"stream": True, "stream_options": {"include_usage": True}}
usage_by_model: dict[str, Counter[str]] = defaultdict(Counter)


def record_usage(model: str, uncached: int, cache_read: int, cache_write: int, output: int) -> None:
    counts = {
        "input_tokens": uncached,
        "cache_read_tokens": cache_read,
        "cache_write_tokens": cache_write,
        "output_tokens": output,
    }
    usage_by_model[model].update(counts, calls=1)


def report_usage() -> None:
    with anthropic_client.messages.stream(**ANTHROPIC_REQUEST) as stream:
        streamed = stream.get_final_message()
    for message in [streamed, anthropic_client.messages.create(**ANTHROPIC_REQUEST)]:
        usage = message.usage
        cached = usage.cache_read_input_tokens, usage.cache_creation_input_tokens
        record_usage(message.model, usage.input_tokens, *cached, usage.output_tokens)

    for create, request in [
        (openai_client.chat.completions.create, {"model": "gpt-6.2-sol", "messages": MESSAGES}),
        (openai_client.chat.completions.create, {"model": "deepseek-flash", "messages": MESSAGES}),
        (openai_client.completions.create, {"model": "unheard-of", "prompt": "Hello"}),
    ]:
        for reply in [create(**request), list(create(**request, **STREAM_WITH_USAGE))[-1]]:
            usage = reply.usage
            details = usage.prompt_tokens_details
            cached = (
                (details.cached_tokens, details.cache_write_tokens) if details else (usage.prompt_cache_hit_tokens, 0)
            )
            record_usage(reply.model, usage.prompt_tokens - sum(cached), *cached, usage.completion_tokens)

    request = {"model": "gpt-6-luna", "input": "Hello"}
    for reply in [
        openai_client.responses.create(**request),
        list(openai_client.responses.create(**request, stream=True))[-1].response,
    ]:
        usage = reply.usage
        details = usage.input_tokens_details
        cached = details.cached_tokens, details.cache_write_tokens
        record_usage(reply.model, usage.input_tokens - sum(cached), *cached, usage.output_tokens)

    embeddings = openai_client.embeddings.create(model="text-embedding-3-small", input="Hello")
    record_usage(embeddings.model, embeddings.usage.prompt_tokens, 0, 0, 0)

    # Without `include_usage` the stream has no token counts, so sentinel must estimate them.
    assert not any(
        chunk.usage for chunk in openai_client.chat.completions.create(model="gpt-4o", messages=MESSAGES, stream=True)
    )
    print(json.dumps(usage_by_model))


def report_refusals() -> None:
    for call in [
        lambda: openai_client.responses.create(model="unheard-of", input="Hello"),
        lambda: anthropic_client.messages.batches.create(requests=[{"custom_id": "a", "params": ANTHROPIC_REQUEST}]),
        lambda: anthropic_client.messages.create(**ANTHROPIC_REQUEST),
        lambda: anthropic_client.messages.create(**ANTHROPIC_REQUEST, stream=True),
    ]:
        try:
            call()
            print("answered")
        except (anthropic.PermissionDeniedError, openai.PermissionDeniedError) as error:
            print(error.response.json()["code"])


{"usage": report_usage, "refusals": report_refusals}[mode]()
