import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from expertstream.generate.reply import Answer, Reasoning, reply_parser
from expertstream.text.markers import Marker, Markers
from expertstream.text.reply_formats import CHANNELS, FORMATS, PLAIN, reply_format
from expertstream.text.tool_calls import ToolCall, ToolSchemas

BY_NAME = {format.name: format for format in reversed((*FORMATS, PLAIN))}
PROPERTIES = {"s": {"type": "string"}, "n": {"type": "integer"}, "b": {"type": "boolean"}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": PROPERTIES}}}]
CALL = ToolCall("f", {"s": "7", "n": 7})
JSON = '{"name": "f", "arguments": {"s": "7", "n": 7}}'

# Each is the same call, as its family's template prints it.
WRITTEN = {
    "granite-list": f"<|tool_call|>[{JSON}]",
    "qwen-json": f"<tool_call>\n{JSON}\n</tool_call>",
    "qwen-tags": "<tool_call>\n<function=f>\n<parameter=s>\n7\n</parameter>\n"
    "<parameter=n>\n7\n</parameter>\n</function>\n</tool_call>",
    "glm": "<tool_call>f\n<arg_key>s</arg_key>\n<arg_value>7</arg_value>\n"
    "<arg_key>n</arg_key>\n<arg_value>7</arg_value>\n</tool_call>",
    "minimax": '<minimax:tool_call>\n<invoke name="f">\n<parameter name="s">7</parameter>\n'
    '<parameter name="n">7</parameter>\n</invoke>\n</minimax:tool_call>',
    "deepseek": '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{"s": "7", "n": 7}'
    "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek-tags": '<｜DSML｜function_calls>\n<｜DSML｜invoke name="f">\n'
    '<｜DSML｜parameter name="s" string="true">7</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="n" string="false">7</｜DSML｜parameter>\n'
    "</｜DSML｜invoke>\n</｜DSML｜function_calls>",
    "gemma": '<|tool_call>call:f{n:7,s:<|"|>7<|"|>}<tool_call|>',
    "channels": '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"s":"7","n":7}',
}


def read(name, pieces, tools=TOOLS, **options):
    parser = reply_parser(BY_NAME[name], schemas=ToolSchemas(tools), **options)
    parts = [part for piece in pieces for part in parser.push(piece)] + parser.finish()
    joined = []
    for kind, group in itertools.groupby(parts, type):
        run = list(group)
        joined += run if kind is ToolCall else [kind("".join(part.text for part in run))]
    return joined


def parse(name, text, **options):
    """The parts, which must not depend on where the text is cut."""
    whole = read(name, [text], **options)
    assert read(name, text, **options) == whole
    return whole


@pytest.mark.parametrize("name", WRITTEN)
def test_each_familys_call(name):
    format, written = BY_NAME[name], WRITTEN[name]
    start, end = format.reasoning
    before = f"{start}\nHm, a < b\n{end}\n\nWait.\n"
    if format is CHANNELS:
        before = (
            "<|channel|>analysis<|message|>Hm, a < b<|end|><|start|>assistant"
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
        )
    assert reply_format(before + written + "<|start_of_role|>") is format
    assert parse(name, before + written) == [Reasoning("Hm, a < b"), Answer("Wait."), CALL]
    assert written.startswith(format.call_opening("f"))


@pytest.mark.parametrize("name", sorted(WRITTEN.keys() - {"channels"}))
def test_a_call_that_is_cut_short_or_unasked_for_is_text(name):
    cut = WRITTEN[name][: WRITTEN[name].rindex("7") + 1]
    assert parse(name, "So: " + cut) == [Answer("So: " + cut)]
    assert parse(name, WRITTEN[name], tools=None) == [Answer(WRITTEN[name])]


@pytest.mark.parametrize(
    ("name", "text", "parts"),
    [
        ("plain", "  a <thin \n", [Answer("  a <thin \n")]),
        ("plain", "Write <think> or </think>", [Answer("Write <think> or </think>")]),
        ("plain", "\n<think>\n\n</think>\n\nHi", [Answer("Hi")]),
        ("plain", "<think>cut </th", [Reasoning("cut </th")]),
        ("granite-list", "<think>a</think><response>b</response>", [Reasoning("a"), Answer("b")]),
        ("granite-list", f"<tool_call>[{JSON}, {JSON}] Ok", [CALL, CALL, Answer("Ok")]),
        ("qwen-json", f"<tool_call>{JSON}", [CALL]),
        (
            "qwen-json",
            f"<tool_call>{{oops}}</tool_call>\n<tool_call>{JSON}</tool_call>",
            [Answer("<tool_call>{oops}</tool_call>"), CALL],
        ),
        (
            "qwen-json",
            '<tool_call>{"name": "f", "arguments": {"s": "</tool_call>"}}</tool_call>',
            [ToolCall("f", {"s": "</tool_call>"})],
        ),
        (
            "granite-list",
            '<tool_call>{"name": "f", "arguments": {"n": NaN}}',
            [Answer('<tool_call>{"name": "f", "arguments": {"n": NaN}}')],
        ),
        (
            "qwen-tags",
            "<tool_call><function=f><parameter=s>\n  </parameter> x\n\n</parameter><parameter=b>\n"
            "True\n</parameter><parameter=n>\nmany\n</parameter></function></tool_call>",
            [ToolCall("f", {"s": "  </parameter> x\n", "b": True, "n": "many"})],
        ),
        ("glm", "<tool_call>f</tool_call>", [ToolCall("f", {})]),
        (
            "gemma",
            '<|tool_call>call:f{a:[{b:true},<|"|>{c:"d"}<|"|>]}<tool_call|>',
            [ToolCall("f", {"a": [{"b": True}, '{c:"d"}']})],
        ),
        ("channels", " to=functions.f<|channel|>commentary json<|message|>{}", [ToolCall("f", {})]),
        ("channels", "<|channel|>commentary to=functions.f<|message|>{x", [Answer("f {x")]),
        ("channels", "<|channel|>analysis<|message|>a<|end|><|start|>assis", [Reasoning("a")]),
        ("channels", "No header", [Answer("No header")]),
    ],
)
def test_awkward_replies(name, text, parts):
    assert parse(name, text) == parts


def test_the_template_may_open_the_reasoning():
    found = parse("qwen-tags", "a</think>b", prompt_end="assistant\n<think>\n")
    assert found == [Reasoning("a"), Answer("b")]
    assert parse("qwen-tags", "b", prompt_end="<think>\n\n</think>\n\n") == [Answer("b")]


def test_text_is_not_held_for_longer_than_it_may_be_a_marker():
    parser = reply_parser(BY_NAME["qwen-json"], schemas=ToolSchemas(TOOLS))
    assert parser.push("a <tool") == [Answer("a")]
    assert parser.push("s") == [Answer(" <tools")]


def test_stray_control_tokens_are_dropped():
    markers = Markers([Marker(1, "<|role|>", True), Marker(2, "<|tool_call|>", True)])
    pieces = ["a", "<|role|>", "b", "<|tool_call|>", JSON]
    assert read("granite-list", pieces, markers=markers) == [Answer("ab"), CALL]


@settings(deadline=None, derandomize=True, max_examples=150)
@given(st.data(), st.sampled_from(sorted(WRITTEN)))
def test_any_jumble_reads_the_same_however_it_is_cut(data, name):
    written = WRITTEN[name]
    bits = [written, written[:30], written[30:], *BY_NAME[name].reasoning, "<|end|>", " ", "a", "<"]
    parse(name, "".join(data.draw(st.lists(st.sampled_from(bits), max_size=6))))
