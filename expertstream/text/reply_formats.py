"""How each family of models marks its reasoning and its tool calls."""

from dataclasses import dataclass

from expertstream.text import tool_calls


@dataclass(frozen=True)
class ReplyFormat:
    name: str
    signs: tuple[str, ...] = ()  # a template that spells all of these uses the format
    reasoning: tuple[str, str] = ("<think>", "</think>")
    call_starts: tuple[str, ...] = ()  # empty if we cannot read the model's calls
    call_end: str | None = None  # None if calls run to the end of the reply
    read: tool_calls.Reader = tool_calls.read_json
    around_name: tuple[str, str] = ("", "")  # how a call begins, before and after the tool's name
    wrapper: tuple[str, ...] = ()  # tags that may stand round the answer

    def opens_reasoning(self, prompt_end: str) -> bool:
        return prompt_end.rstrip().endswith(self.reasoning[0])

    def call_opening(self, name: str | None, *, in_reasoning: bool = False) -> str:
        """Text that, put after the prompt, leaves the model no choice but to call a tool."""
        before, after = self.around_name
        opening = self.call_starts[0] + before + (name + after if name else "")
        return (self.reasoning[1] + "\n\n" if in_reasoning else "") + opening


PLAIN = ReplyFormat("plain")
CHANNELS = ReplyFormat(
    "channels",
    signs=("<|channel|>", "<|message|>"),
    call_starts=("<|channel|>",),
    around_name=("commentary to=functions.", " <|constrain|>json<|message|>"),
)
GRANITE_LIST = ReplyFormat(
    "granite-list",
    signs=("<|tool_call|>", "<|start_of_role|>"),
    call_starts=("<|tool_call|>", "<tool_call>"),  # the small models often spell out the second
    around_name=('[{"name": "', '", "arguments":'),
    wrapper=("<response>", "</response>"),
)


def _dsml(block: str) -> ReplyFormat:
    return ReplyFormat(
        "deepseek-tags",
        signs=("｜DSML｜", block + ">"),
        call_starts=(f"<｜DSML｜{block}>",),
        call_end=f"</｜DSML｜{block}>",
        read=tool_calls.read_invoke_tags,
        around_name=('\n<｜DSML｜invoke name="', '">\n'),
    )


# The first that fits is taken.
FORMATS = (
    CHANNELS,
    GRANITE_LIST,
    ReplyFormat(
        "gemma",
        signs=("<|tool_call>", "<channel|>"),
        reasoning=("<|channel>thought", "<channel|>"),
        call_starts=("<|tool_call>",),
        call_end="<tool_call|>",
        read=tool_calls.read_gemma,
        around_name=("call:", "{"),
    ),
    ReplyFormat(
        "minimax",
        signs=("<minimax:tool_call>",),
        call_starts=("<minimax:tool_call>",),
        call_end="</minimax:tool_call>",
        read=tool_calls.read_invoke_tags,
        around_name=('\n<invoke name="', '">\n'),
    ),
    _dsml("function_calls"),
    _dsml("tool_calls"),
    ReplyFormat(
        "deepseek",
        signs=("<｜tool▁calls▁begin｜>",),
        call_starts=("<｜tool▁calls▁begin｜>",),
        call_end="<｜tool▁calls▁end｜>",
        read=tool_calls.read_separated,
        around_name=("<｜tool▁call▁begin｜>", "<｜tool▁sep｜>"),
    ),
    ReplyFormat(
        "glm",
        signs=("<tool_call>", "<arg_key>"),
        call_starts=("<tool_call>",),
        call_end="</tool_call>",
        read=tool_calls.read_key_value_tags,
    ),
    ReplyFormat(
        "qwen-tags",
        signs=("<tool_call>", "<function="),
        call_starts=("<tool_call>",),
        call_end="</tool_call>",
        read=tool_calls.read_function_tags,
        around_name=("\n<function=", ">\n"),
    ),
    ReplyFormat(
        "qwen-json",  # Granite 4 too
        signs=("<tool_call>",),
        call_starts=("<tool_call>",),
        call_end="</tool_call>",
        around_name=('\n{"name": "', '", "arguments":'),
    ),
)


def reply_format(template_source: str) -> ReplyFormat:
    """The format that a chat template teaches its model."""
    return next((f for f in FORMATS if all(s in template_source for s in f.signs)), PLAIN)
