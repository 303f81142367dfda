import copy

import pytest

from expertstream.errors import InputError
from expertstream.text.conversation import prepare_conversation


def call(id, arguments):
    return {"id": id, "type": "function", "function": {"name": "f", "arguments": arguments}}


MESSAGES = [
    {"role": "system", "content": "A"},
    {"role": "developer", "content": [{"type": "text", "text": t} for t in "BC"]},
    {
        "role": "assistant",
        "content": None,
        "refusal": None,
        "reasoning": "Hm",
        "tool_calls": [call("1", '{"a": 1}'), call("2", "")],
    },
    {"role": "tool", "tool_call_id": "2", "content": "two"},
    {"role": "tool", "tool_call_id": "1", "content": "one"},
    {"role": "assistant", "content": "So", "tool_calls": []},
    {"role": "system", "content": "Late"},
]


def prepared(source):
    given = copy.deepcopy(MESSAGES)
    messages, _ = prepare_conversation(source, given)
    assert given == MESSAGES
    return messages


def test_messages_become_what_templates_expect():
    system, calling, *_, plain, late = prepared("<tool_call>")
    assert system == {"role": "system", "content": "A\n\nB\nC"}
    assert (calling["content"], calling["reasoning_content"]) == ("", "Hm")
    assert calling["tool_calls"] == [call("1", {"a": 1}), call("2", {})]
    assert plain == {"role": "assistant", "content": "So"}
    assert late["role"] == "system"


def test_granite_gets_its_calls_as_text():
    _, calling, result, *_ = prepared("<|start_of_role|><|tool_call|>")
    assert calling["content"] == (
        '<|tool_call|>[{"name": "f", "arguments": {"a": 1}}, {"name": "f", "arguments": {}}]'
    )
    assert result["role"] == "tool_response"


def test_gpt_oss_gets_each_call_with_its_result():
    messages = prepared("<|channel|><|message|>")[1:]
    assert [m["content"] for m in messages] == ["Hm", "one", "", "two", "So", "Late"]
    assert [m["tool_calls"][0]["id"] for m in messages if "tool_calls" in m] == ["1", "2"]
    assert messages[-1]["role"] == "user"


def test_a_bare_tool_is_filled_in():
    _, (tool,) = prepare_conversation("", MESSAGES, [{"name": "f", "description": None}])
    parameters = {"type": "object", "properties": {}}
    assert tool["function"] == {"name": "f", "description": "", "parameters": parameters}


@pytest.mark.parametrize(
    "message",
    [
        "Hello",
        {"role": "user", "content": 7},
        {"role": "user", "content": [{"type": "text"}]},
        {"role": "assistant", "tool_calls": [call("1", "{")]},
        {"role": "assistant", "tool_calls": "f"},
    ],
)
def test_a_bad_message_is_named(message):
    with pytest.raises(InputError, match="message 1"):
        prepare_conversation("", [MESSAGES[0], message])
