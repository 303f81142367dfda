import json

import pytest

from tests.conftest import GRANITE

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the current weather in a city",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "The city's name"}},
            "required": ["city"],
        },
    },
}


@pytest.mark.real
def test_the_official_client_against_a_server_process(serve_process):
    served = serve_process(GRANITE, "--port", "0", "--api-key", "sesame", key="sesame")
    question, greedy = "What is the capital of France?", {"temperature": 0, "max_tokens": 80}
    (plain,) = served.chat(question, **greedy).choices
    assert "Paris" in plain.message.content
    assert plain.finish_reason == "stop"

    chunks = list(
        served.chat(question, stream=True, stream_options={"include_usage": True}, **greedy)
    )
    assert "".join(c.choices[0].delta.content or "" for c in chunks[:-1]) == plain.message.content
    assert chunks[-1].usage.prompt_tokens_details.cached_tokens > 0

    messages = [{"role": "user", "content": "What is the weather in Boston?"}]
    for choice in ("required", WEATHER, "auto"):
        (called,) = served.chat(
            messages=messages, tools=[WEATHER], tool_choice=choice, **greedy
        ).choices
        assert called.finish_reason == "tool_calls", called
        (call,) = called.message.tool_calls
        assert call.function.name == "get_weather"
        assert json.loads(call.function.arguments) == {"city": "Boston"}

    result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 23, "sky": "sunny"}'}
    (final,) = served.chat(
        messages=[*messages, called.message, result], tools=[WEATHER], **greedy
    ).choices
    assert "23" in final.message.content

    served.process.terminate()
    assert served.process.wait() == 0
