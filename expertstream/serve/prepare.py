"""Turns a request's body into an order for the model. Whatever can be refused is refused here."""

from array import array
from dataclasses import dataclass, replace
from typing import Any

from expertstream.generate.generation import Options
from expertstream.generate.pipeline import PROMPT_END_TOKENS, Chat, Rules
from expertstream.model import Model
from expertstream.serve.failures import ApiError, invalid, unsupported
from expertstream.serve.limits import MOST_HELD_LOGPROBS
from expertstream.serve.schema import ChatBody, CompletionBody, GenerationBody, parse
from expertstream.text.reply_formats import reply_format
from expertstream.text.tool_calls import ToolSchemas

_ROLES = ("system", "developer", "user", "assistant", "tool")
_SAMPLING = {"temperature", "top_p", "min_p", "seed", "presence_penalty", "frequency_penalty"}


@dataclass(frozen=True)
class Order:
    """All that is kept of a request's body."""

    prompt: "array[int]"
    options: Options
    stream: bool
    include_usage: bool

    @property
    def chat(self) -> Chat | None:
        """None for a plain completion."""
        return self.options.rules.chat


def prepare_completion(model: Model, raw: bytes) -> Order:
    body = parse(CompletionBody, raw)
    prompt = body.prompt
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise unsupported("prompt", "several prompts are not supported; send one a request")
        prompt = prompt[0]
    if isinstance(prompt, str):
        prompt = model.tokenize(prompt)
    size = model.tokenizer.vocabulary_size
    if not isinstance(prompt, list) or not all(type(t) is int and 0 <= t < size for t in prompt):
        raise invalid("prompt", f"prompt must be text, or a list of token ids below {size}")
    return _order(model, body, prompt, body.max_tokens, body.logprobs, None)


def prepare_chat(model: Model, raw: bytes) -> Order:
    body = parse(ChatBody, raw)
    _check_messages(body.messages)
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "top_logprobs needs logprobs to be true")
    forced, named = _tool_choice(body.tool_choice, _tool_names(body.tools))
    tools = [] if body.tool_choice == "none" else body.tools
    format = reply_format(model.chat_template.source)
    if tools and not format.call_starts:
        raise unsupported("tools", f"{model.name}'s chat template has no tool calls that we know")

    prompt = model.chat_prompt(
        body.messages,
        tools=tools or None,
        reasoning_effort=body.reasoning_effort,
        template_arguments=body.chat_template_kwargs,
    )
    prompt_end, opening = model.tokenizer.decode(prompt[-PROMPT_END_TOKENS:], special=True), ""
    if forced:
        opening = format.call_opening(named, in_reasoning=format.opens_reasoning(prompt_end))
        prompt += model.tokenizer.encode(opening, add_bos=False)
    one_call = bool(named) or not body.parallel_tool_calls
    chat = Chat(format, prompt_end, ToolSchemas(tools), opening, named, one_call)
    most = body.max_completion_tokens or body.max_tokens
    return _order(model, body, prompt, most, body.top_logprobs if body.logprobs else None, chat)


def _check_messages(messages: list[dict[str, Any]]) -> None:
    for index, message in enumerate(messages):
        where = f"messages.{index}"
        if message.get("role") not in _ROLES:
            raise invalid(f"{where}.role", f"{where}.role must be one of {', '.join(_ROLES)}")
        if message.get("content") is None and message["role"] != "assistant":
            raise invalid(f"{where}.content", f"{where}.content is missing")
        for name in ("function_call", "audio"):
            if message.get(name) is not None:
                raise unsupported(f"{where}.{name}", f"{where}.{name} is not supported")


def _tool_names(tools: list[dict[str, Any]]) -> list[str]:
    names = []
    for index, tool in enumerate(tools):
        where = f"tools.{index}"
        if tool.get("type") != "function":
            raise unsupported(f"{where}.type", f'{where}.type must be "function"')
        function = tool.get("function")
        name = function.get("name") if isinstance(function, dict) else None
        if not (function and isinstance(name, str) and name):
            raise invalid(f"{where}.function.name", f"{where}.function needs a name")
        if not isinstance(function.get("parameters"), dict | None):
            raise invalid(f"{where}.function.parameters", f"{name}'s parameters must be an object")
        if function.get("strict"):
            raise unsupported(
                f"{where}.function.strict",
                "strict is not supported, since sampling is not held to a schema; set it to false",
            )
        names.append(name)
    return names


def _tool_choice(choice: Any, names: list[str]) -> tuple[bool, str | None]:
    """Whether a call is forced, and of which tool."""
    match choice:
        case "auto" | "none":
            return False, None
        case "required" if names:
            return True, None
        case {"type": "function", "function": {"name": str(name)}} if name in names:
            return True, name
    raise invalid(
        "tool_choice",
        'tool_choice must be "auto" or "none", or with tools "required" or '
        '{"type": "function", "function": {"name": ...}} that names one of them',
    )


def _order(
    model: Model,
    body: GenerationBody,
    prompt: list[int],
    max_tokens: int | None,
    logprobs: int | None,
    chat: Chat | None,
) -> Order:
    param = "messages" if chat else "prompt"
    if not prompt:
        raise invalid(param, "the prompt is empty")
    if len(prompt) >= model.context:
        message = (
            f"the maximum context length is {model.context} tokens, and the prompt has "
            f"{len(prompt)}. Shorten it, or start the server with a larger --context"
        )
        raise ApiError(400, "context_length_exceeded", message, param)
    if logprobs is not None and not body.stream:
        most = MOST_HELD_LOGPROBS // (logprobs + 1)
        if max_tokens and min(max_tokens, model.context - len(prompt)) > most:
            message = f"with these logprobs, an answer of over {most} tokens must be streamed"
            raise invalid("max_tokens", message)
        max_tokens = max_tokens or most

    sampling = body.model_dump(include=_SAMPLING, exclude_none=True)
    if body.top_k is not None:
        sampling["top_k"] = max(body.top_k, 0)  # vLLM's clients turn it off with -1
    if penalty := body.repeat_penalty or body.repetition_penalty:
        sampling["repeat_penalty"] = penalty
    if body.logit_bias:
        sampling["logit_bias"] = {int(token): bias for token, bias in body.logit_bias.items()}
    checked = Options.checked(
        model.tokenizer.vocabulary_size, max_tokens, None, logprobs, **sampling
    )
    options = replace(checked, rules=Rules(answer_stop=body.stop, chat=chat))
    return Order(array("i", prompt), options, body.stream, body.stream_options.include_usage)
