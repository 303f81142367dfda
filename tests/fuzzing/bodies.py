"""Sound request bodies for each route, with as many fields as it reads."""

SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "integer"}, "b": {"type": "array", "items": {"enum": ["x", 1]}}},
    "required": ["a"],
}
SCHEMAS = [
    SCHEMA,
    {
        "type": "object",
        "properties": {
            "a": {"$ref": "#/$defs/n"},
            "b": {"anyOf": [{"const": 1}, {"type": ["string", "null"], "pattern": "^a+$"}]},
            "c": {"type": "array", "prefixItems": [{"format": "date"}], "maxItems": 2},
        },
        "$defs": {"n": {"allOf": [{"type": "number", "minimum": 0, "multipleOf": 2}]}},
        "additionalProperties": False,
    },
]
SAMPLING = {"model": "m", "temperature": 0.5, "top_p": 0.9, "top_k": 5, "stream": False}
OPENAI = SAMPLING | {"seed": 1, "stop": ["x"], "logit_bias": {"5": 1}, "n": 2, "max_tokens": 9}
OPENAI |= {"presence_penalty": 0.1, "min_p": 0.1, "stream_options": {"include_usage": True}}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA, "strict": False}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}


def _said(role, content, **more):
    return {"role": role, "content": content, **more}


CHAT = [
    OPENAI
    | {"messages": [_said("system", "s"), _said("user", [{"type": "text", "text": "u"}])]}
    | {"logprobs": True, "top_logprobs": 2, "reasoning_effort": "low"}
    | {"response_format": {"type": "text"}, "chat_template_kwargs": {"enable_thinking": True}},
    {
        "messages": [
            _said("user", "u", name="n"),
            _said("assistant", None, tool_calls=[CALL], reasoning_content="r"),
            _said("tool", "t", tool_call_id="c"),
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "parallel_tool_calls": False,
    },
]
COMPLETIONS = [
    OPENAI | {"prompt": ["a", "b"], "echo": True, "logprobs": 1},
    {"prompt": [[1, 2], [3]], "max_tokens": 0, "stream": True},
]
EMBEDDINGS = [{"input": ["a", "b"], "encoding_format": "base64"}, {"input": [[1, 2]]}]
MESSAGES = [
    SAMPLING
    | {"system": [{"type": "text", "text": "s"}], "max_tokens": 9, "stop_sequences": ["x"]}
    | {"messages": [_said("user", "u"), _said("assistant", "a")], "thinking": {"type": "enabled"}},
    {
        "messages": [
            _said("user", [{"type": "text", "text": "u", "cache_control": {"type": "ephemeral"}}]),
            _said(
                "assistant",
                [
                    {"type": "thinking", "thinking": "r", "signature": "s"},
                    {"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}},
                ],
            ),
            _said("user", [{"type": "tool_result", "tool_use_id": "c", "content": "t"}]),
        ],
        "tools": [{"name": "f", "description": "d", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "f"},
        "output_config": {"effort": "low"},
        "stream": True,
    },
]
RESPONSES = [
    SAMPLING
    | {"input": "u", "instructions": "s", "max_output_tokens": 9, "include": []}
    | {"reasoning": {"effort": "low"}, "text": {"format": {"type": "text"}}},
    {
        "input": [
            _said("user", [{"type": "input_text", "text": "u"}], type="message"),
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "r"}]},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": '{"a": 1}'},
            {"type": "function_call_output", "call_id": "c", "output": "t"},
            {"type": "custom_tool_call", "call_id": "d", "name": "g", "input": "i"},
            {"type": "custom_tool_call_output", "call_id": "d", "output": "t"},
        ],
        "tools": [
            {"type": "namespace", "name": "n", "tools": [{"type": "function", **FUNCTION}]},
            {"type": "custom", "name": "g", "format": {"type": "text"}},
        ],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "f"}]},
        "stream": True,
    },
]
TOKENIZER = [
    {"prompt": "é a", "add_special_tokens": False, "return_token_strs": True},
    {key: CHAT[1][key] for key in ("messages", "tools")} | {"chat_template_kwargs": {"a": 1}},
    {"tokens": [1, 200, 257]},
]
