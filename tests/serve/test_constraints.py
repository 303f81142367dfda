"""Each protocol's ways to hold an answer reach the sampler, here of a random model."""

import json
import re

import jsonschema
import pytest

HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": ["x", "y"]}, "b": {"type": "boolean"}},
    "required": ["a", "b"],
    "additionalProperties": False,
}


class Chat:
    path, plain = "/v1/chat/completions", {"messages": HI}

    def schema(self, schema):
        return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}

    def tools(self):
        tools = [{"name": name, "parameters": SCHEMA, "strict": True} for name in "fg"]
        return {
            "tools": [{"type": "function", "function": tool} for tool in tools],
            "tool_choice": {"type": "function", "function": {"name": "g"}},
        }

    def text(self, found):
        return found["choices"][0]["message"]["content"]

    def call(self, found):
        function = found["choices"][0]["message"]["tool_calls"][0]["function"]
        return function["name"], json.loads(function["arguments"])


class Messages:
    path, plain = "/v1/messages", {"messages": HI}

    def schema(self, schema):
        return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}

    def tools(self):
        tools = [{"name": name, "input_schema": SCHEMA, "strict": True} for name in "fg"]
        return {"tools": tools, "tool_choice": {"type": "tool", "name": "g"}}

    def text(self, found):
        return found["content"][-1]["text"]

    def call(self, found):
        return found["content"][-1]["name"], found["content"][-1]["input"]


class Responses:
    path, plain = "/v1/responses", {"input": HI}

    def schema(self, schema):
        return {"text": {"format": {"type": "json_schema", "name": "s", "schema": schema}}}

    def tools(self):
        tool = {"type": "function", "parameters": SCHEMA, "strict": True}
        tools = [tool | {"name": name} for name in "fg"]
        return {"tools": tools, "tool_choice": {"type": "function", "name": "g"}}

    def text(self, found):
        return found["output"][-1]["content"][0]["text"]

    def call(self, found):
        return found["output"][-1]["name"], json.loads(found["output"][-1]["arguments"])


@pytest.fixture(params=[Chat, Messages, Responses])
def protocol(request):
    return request.param()


@pytest.fixture
def ask(served, protocol):
    def asked(fields, status=200):
        greedy = {"temperature": 0, "enable_thinking": False}
        found = served.call(protocol.path, protocol.plain | greedy | fields)
        assert found[0] == status, found
        return found[1]

    return asked


def test_an_answer_is_held(ask, protocol):
    jsonschema.validate(json.loads(protocol.text(ask(protocol.schema(SCHEMA)))), SCHEMA)
    assert re.fullmatch(r"[0-9]{3}", protocol.text(ask({"regex": "[0-9]{3}"})))
    assert protocol.text(ask({"guided_choice": ["yes", "no"]})) in ("yes", "no")


def test_a_named_strict_tool_is_called(ask, protocol):
    name, arguments = protocol.call(ask(protocol.tools()))
    assert name == "g"
    jsonschema.validate(arguments, SCHEMA)


def test_a_schema_that_cannot_be_enforced_is_refused_by_its_part(ask, protocol):
    refused = ask(protocol.schema({"type": "array", "uniqueItems": True}), status=400)
    assert "uniqueItems" in refused["error"]["message"]
