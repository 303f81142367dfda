"""One way to ask for more or less reasoning, in the words that each chat template knows."""

from collections.abc import Mapping
from typing import Any

from expertstream.errors import InputError

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh")
_SWITCHES = ("enable_thinking", "thinking")  # Qwen, GLM and Gemma; Granite and DeepSeek
_HARMONY_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high"}  # gpt-oss knows three
_OURS = ("messages", "tools")


def template_arguments(
    template: str,
    given: Mapping[str, Any] | None,
    reasoning_effort: str | None,
    enable_thinking: bool | None,
) -> dict[str, Any]:
    """The variables for a template. Those `given` by name win over those that are implied."""
    given = {} if given is None else given
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise InputError('template_arguments must be a mapping such as {"enable_thinking": False}')
    for name in _OURS:
        if name in given:
            raise InputError(f"{name} is an argument of its own, not a template argument")
    if reasoning_effort is not None and reasoning_effort not in EFFORTS:
        raise InputError(
            f"reasoning_effort must be one of {', '.join(EFFORTS)}, not {reasoning_effort!r}"
        )
    if not isinstance(enable_thinking, bool | None):
        raise InputError(f"enable_thinking must be True or False, not {enable_thinking!r}")

    implied: dict[str, Any] = {}
    if enable_thinking is None and reasoning_effort is not None:
        enable_thinking = reasoning_effort != "none"
    if enable_thinking is not None:
        implied = dict.fromkeys(_SWITCHES, enable_thinking)
    if effort := reasoning_effort or ("none" if enable_thinking is False else None):
        is_harmony = "<|channel|>" in template
        implied["reasoning_effort"] = _HARMONY_EFFORTS.get(effort, effort) if is_harmony else effort
    return implied | dict(given)
