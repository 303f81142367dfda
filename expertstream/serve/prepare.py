"""Turns what any protocol asks into jobs for the model."""

from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from expertstream.errors import ContextFullError
from expertstream.generate.preparation import Prepared
from expertstream.generate.rendering import Rendering
from expertstream.model import Model
from expertstream.serve.failures import ApiError, invalid, unsupported
from expertstream.serve.jobs import Job
from expertstream.serve.limits import MOST_HELD_LOGPROBS
from expertstream.serve.schema import ConversationBody, Json
from expertstream.text import TokenLimit
from expertstream.text.reply_formats import reply_format

_ALWAYS_COUNTED = 65_536  # tokens


@dataclass(frozen=True)
class Question:
    """A conversation to answer, in the terms of `Model.chat`. Every protocol makes one."""

    messages: list[Json]
    tools: list[Json] = field(default_factory=list)
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    response_format: Json | None = None
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    continue_final_message: bool = False
    max_tokens: int | None = None
    answer_stop: Sequence[str] = ()
    logprobs: int | None = None


def chat_job(
    model: Model, question: Question, body: ConversationBody, param: str = "messages"
) -> Job:
    """`body` has the options that are spelled alike in all protocols, and those win."""
    offered = question.tools and question.tool_choice != "none"
    if offered and reply_format(model.chat_template.source).calls is None:
        raise unsupported("tools", f"{model.name}'s chat template has no tool calls that we know")
    options = vars(question) | body.options()
    with naming(param):
        return _job(model, model._prepare_chat(options.pop("messages"), **options))


def count_prompt(model: Model, question: Question, body: ConversationBody) -> int:
    """It counts past the context too, since clients ask in order to know how much to cut."""
    options = vars(question) | body.options()
    if question.tool_choice == "none":
        options["tools"] = None
    limit = TokenLimit(max(2 * model.context, _ALWAYS_COUNTED))
    rendering = Rendering.taken_from(options)
    with naming("messages"):
        return len(rendering.prompt(model.chat_template, question.messages, limit))


@contextmanager
def naming(param: str) -> Iterator[None]:
    """Agents look for the code, and some for these first words, to shorten their history."""
    try:
        yield
    except ContextFullError as error:
        message = f"the prompt is too long for the maximum context length: {error}"
        raise ApiError(400, "context_length_exceeded", message, param) from None


def _job(model: Model, prepared: Prepared) -> Job:
    model._limit.check(len(prepared.prompt) + 1)  # an answer has at least one token
    return Job(array("i", prepared.prompt), prepared.options)


def repeated(jobs: list[Job], n: int) -> list[Job]:
    """So many answers to each."""
    return [
        replace(job, options=job.options.nth(number), repeat=number > 0)
        for job in jobs
        for number in range(n)
    ]


def held_whole(model: Model, jobs: list[Job]) -> list[Job]:
    """Bounds the log-probabilities of answers that are not streamed, and so are kept whole."""

    def bounded(job: Job) -> Job:
        options = job.options
        if options.logprobs is None:
            return job
        most = max(1, MOST_HELD_LOGPROBS // (options.logprobs + 1) // len(jobs))
        if options.max_tokens is None:
            return replace(job, options=replace(options, max_tokens=most))
        if min(options.max_tokens, model.context - len(job.prompt)) > most:
            message = f"with these logprobs, an answer of over {most} tokens must be streamed"
            raise invalid("max_tokens", message)
        return job

    return [bounded(job) for job in jobs]
