"""`expertstream run`: answer one prompt."""

import io
import os
import select
import sys
import time
from typing import Annotated

import typer

from expertstream.cli import asking
from expertstream.cli.figures import PromptBar, usage_lines
from expertstream.cli.opening import open_model
from expertstream.cli.options import Knobs, ModelArgument, with_knobs
from expertstream.cli.output import tell
from expertstream.cli.screen import PlainScreen
from expertstream.errors import ContextFullError, InputError
from expertstream.settings import variable

PATIENCE = 1.0  # seconds: a parent process may leave us a pipe that it never writes to or closes
CHARACTERS_PER_TOKEN = 32  # more than any text has on average


@with_knobs
def run(
    knobs: Knobs,
    source: ModelArgument,
    prompt: Annotated[
        str | None,
        typer.Argument(metavar="[PROMPT]", help="What to ask. Piped text goes before it."),
    ] = None,
    system: asking.System = None,
    reasoning_effort: asking.ReasoningEffort = None,
    thinking: asking.Thinking = None,
    template_argument: asking.TemplateArguments = None,
    max_tokens: asking.MaxTokens = None,
    temperature: asking.Temperature = None,
    top_k: asking.TopK = None,
    top_p: asking.TopP = None,
    min_p: asking.MinP = None,
    repeat_penalty: asking.RepeatPenalty = None,
    seed: asking.Seed = None,
    stop: asking.Stop = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt, without the chat template.")
    ] = False,
    stdin: Annotated[
        bool | None,
        typer.Option("--stdin/--no-stdin", help="Wait for standard input, or leave it alone."),
    ] = None,
) -> None:
    """Answer one prompt."""
    from expertstream.generate.reply import Answer, Reasoning

    options = asking.given(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repeat_penalty=repeat_penalty,
        seed=seed,
        stop=stop,
    )
    template = asking.template_options(system, reasoning_effort, thinking, template_argument)
    if raw and template:
        raise InputError("--raw uses no chat template, so it takes no system prompt or thinking")
    if prompt == "-":
        prompt, stdin = None, True
    descriptor = _input_descriptor(stdin)
    if descriptor is None:
        _joined("", prompt, raw)  # refuse now, not after the load
    deadline = time.monotonic() + PATIENCE if prompt and not stdin else None

    with open_model(source, knobs) as model, PromptBar() as bar:
        piped = "" if descriptor is None else _read(descriptor, deadline, model.context)
        prompt = _joined(piped, prompt, raw)
        if raw:
            completion = model.generate(prompt, progress=bar, **options)
        else:
            message = {"role": "user", "content": prompt}
            completion = model.chat([message], progress=bar, **template, **options)
        screen = PlainScreen()
        with completion:
            try:
                for part in completion.parts():
                    bar.clear()
                    if isinstance(part, Reasoning):
                        screen.reasoning(part.text)
                    elif isinstance(part, Answer):
                        screen.answer(part.text)
            finally:
                bar.clear()
                screen.finish()
        usage = completion.usage
        tell("\n".join(usage_lines(usage, model.path == "streamed")))
        if usage.prompt_tokens + usage.answer_tokens >= model.context:
            tell(f"the context of {model.context:,} tokens is full; --context raises it")
        elif completion.finish_reason == "length":
            tell("stopped at the token limit")


def _input_descriptor(wanted: bool | None) -> int | None:
    try:
        descriptor = sys.stdin.fileno()
    except (AttributeError, io.UnsupportedOperation):  # closed, or not a file
        return None
    return descriptor if wanted or (wanted is None and not os.isatty(descriptor)) else None


def _read(descriptor: int, deadline: float | None, context: int) -> str:
    most = context * CHARACTERS_PER_TOKEN
    try:
        wait = deadline and max(0.0, deadline - time.monotonic())
        if not select.select([descriptor], [], [], wait)[0]:
            tell("nothing came on standard input, so it is left out; --stdin waits for it")
            return ""
        with open(descriptor, encoding="utf-8-sig", closefd=False) as file:
            text = file.read(most + 1)
    except UnicodeDecodeError:
        text = "\0"
    except OSError as error:
        if deadline:  # nohup leaves one that cannot be read
            return ""
        raise InputError(f"cannot read standard input: {error.strerror}") from None
    if "\0" in text:
        raise InputError("standard input is not UTF-8 text; convert it first, as iconv does")
    if len(text) > most:
        raise ContextFullError(
            f"standard input is far longer than the context of {context} tokens. "
            f"Give less, or raise {variable('context')}."
        )
    return text


def _joined(piped: str, prompt: str | None, raw: bool) -> str:
    parts = [piped if raw else piped.strip("\n"), prompt or ""]
    text = "".join(parts) if raw else "\n\n".join(part for part in parts if part.strip())
    if not text:
        raise InputError("there is no prompt; give it after the model, or pipe it in")
    return text
