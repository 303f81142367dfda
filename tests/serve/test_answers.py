import json

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from expertstream.errors import ReadError

# The client says this of /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("f", "g")]
TWO_CALLS = (
    '<tool_call>{"name": "f", "arguments": {"a": "é"}}</tool_call>\n'
    '<tool_call>{"name": "g", "arguments": {}}</tool_call>'
)
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(params=["whole", "streamed"])
def ask(request, served):
    """The client's own code puts a stream together."""

    def streamed(**options):
        state = ChatCompletionStreamState()
        for chunk in served.chat(stream=True, stream_options={"include_usage": True}, **options):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    return served.chat if request.param == "whole" else streamed


def calls(choice):
    functions = [call.function for call in choice.message.tool_calls or ()]
    return [(function.name, json.loads(function.arguments)) for function in functions]


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0},
        {"temperature": 1.5, "seed": 7, "top_p": 0.9, "frequency_penalty": 2},
        {"temperature": 0, "presence_penalty": -2, "logit_bias": {70: 100}},
    ],
)
def test_a_completion_is_the_librarys(served, model, sampling):
    expected = "".join(model.generate("Once", max_tokens=12, **sampling))
    options = {"model": "any", "prompt": "Once", "max_tokens": 12, **sampling}
    assert served.client.completions.create(**options).choices[0].text == expected
    chunks = served.client.completions.create(stream=True, **options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected


def test_logprobs_and_usage_are_the_librarys(ask, model):
    with model.chat(HELLO, max_tokens=4, temperature=0, logprobs=3) as expected:
        pieces = list(expected.pieces())
    found = ask(
        messages=HELLO, max_completion_tokens=4, temperature=0, logprobs=True, top_logprobs=3
    )
    assert [
        (bytes(entry.bytes), entry.logprob, [other.logprob for other in entry.top_logprobs])
        for entry in found.choices[0].logprobs.content
    ] == [
        (model.tokenizer.token_bytes(piece.token), piece.logprob, [value for _, value in piece.top])
        for piece in pieces
    ]
    prompt, usage = expected.usage.prompt_tokens, found.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (prompt, 4)
    assert 0 < usage.prompt_tokens_details.cached_tokens <= prompt
    assert found.choices[0].finish_reason == "length"


def test_a_completion_takes_token_ids_and_gives_offsets(served, script, model):
    script.reply = "a<think>"  # which is only text here
    prompt = [model.tokenize("Go")]
    (choice,) = served.client.completions.create(model="any", prompt=prompt, logprobs=1).choices
    assert (script.prompts, choice.text, choice.finish_reason) == (["Go"], "a<think>", "stop")
    assert choice.logprobs.tokens == list("a<think>")
    assert choice.logprobs.text_offset == list(range(8))


def test_reasoning_is_kept_apart_and_stops_spare_it(ask, script):
    script.reply = "\nA STOP.\n</think>\n\nYes\u2028. STOP here"
    found = ask(reasoning_effort="high", stop="STOP")
    (choice,) = found.choices
    assert script.prompts[0].endswith("<think>")
    assert (choice.message.reasoning_content, choice.message.content) == ("A STOP.", "Yes\u2028. ")
    assert choice.finish_reason == "stop"
    assert found.usage.completion_tokens_details.reasoning_tokens == len("\nA STOP.\n</think")


@pytest.mark.parametrize(("parallel", "count"), [(True, 2), (False, 1)])
def test_tool_calls(ask, script, parallel, count):
    script.reply = "Wait.\n" + TWO_CALLS
    (choice,) = ask(tools=TOOLS, parallel_tool_calls=parallel).choices
    assert calls(choice) == [("f", {"a": "é"}), ("g", {})][:count]
    assert (choice.message.content, choice.finish_reason) == ("Wait.", "tool_calls")
    assert len({call.id for call in choice.message.tool_calls}) == count


def test_an_agents_request(served, script):
    script.reply = "Done"
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a":1}'}}
    found = served.chat(
        messages=[
            {"role": "developer", "content": [{"type": "text", "text": "Be brief"}]},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": "2"},
        ],
        tools=TOOLS,
        tool_choice="none",
        user="u",
        store=False,
        n=1,
        stop=None,
        response_format={"type": "text"},
        extra_body={"chat_template_kwargs": {"enable_thinking": True}, "top_k": -1},
    )
    assert script.prompts == ['system: Be briefassistant: {"a": 1}tool: 2><think>']
    assert found.choices[0].message.reasoning_content == "Done"


def test_an_early_error_sets_a_streams_status(served, script):
    script.error = ReadError("the disk failed")
    with pytest.raises(openai.InternalServerError, match="the disk failed"):
        served.chat(stream=True)


def test_a_late_error_ends_the_stream_and_spares_the_server(served, script, capsys):
    script.reply, script.error, script.error_after = "abcdef", KeyError("private"), 3
    seen = []
    with pytest.raises(openai.APIError, match="the server failed"):
        for chunk in served.client.completions.create(model="any", prompt="x", stream=True):
            seen.append(chunk.choices[0].text)
    assert seen == ["a", "b", "c"]
    assert "KeyError: 'private'" in capsys.readouterr().err
    script.error = None
    assert served.client.completions.create(model="any", prompt="x").choices[0].text == "abcdef"
