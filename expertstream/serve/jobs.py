"""What the model is to do for a request, and what came of it. Neither knows of a protocol."""

from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from expertstream.generate.generation import Delta, Generation, Piece
from expertstream.generate.options import Options
from expertstream.generate.reply import Part
from expertstream.generate.request import Usage
from expertstream.model import Model
from expertstream.text.tool_calls import ToolCall


@dataclass(frozen=True)
class Job:
    """One answer to generate."""

    prompt: "array[int]"
    options: Options
    repeat: bool = False  # a further answer to the prompt before, which is counted only once

    def generation(
        self, model: Model, notify: Callable[[], object], bulk: bool = False
    ) -> Generation:
        prompt = self.prompt.tolist()
        return Generation(prompt, self.options, model.tokenizer, model.context, notify, bulk)

    def choice(self, request: Generation) -> "Choice":
        """Once what `generation` gave has finished."""
        return Choice.of(request)


@dataclass(frozen=True)
class Choice:
    """One finished answer. Of a stream, it lacks the parts and pieces that were sent."""

    finish_reason: str  # stop, length or tool_calls
    usage: Usage
    reasoning_tokens: int = 0
    stop_string: str | None = None  # the one that ended it
    parts: list[Part] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)  # those with a log-probability
    vector: np.ndarray | None = None  # of an embedding, which has nothing else

    @classmethod
    def of(cls, generation: Generation, deltas: Iterable[Delta] | None = None) -> "Choice":
        """From a finished generation. The deltas are by default those that it still holds."""
        deltas = list(generation.deltas if deltas is None else deltas)
        pipeline = generation.pipeline
        reason = "length" if not pipeline.stopped else "tool_calls" if pipeline.calls else "stop"
        return cls(
            reason,
            generation.usage,
            generation.reasoning_tokens,
            pipeline.stop_string,
            joined(part for delta in deltas for part in delta.parts),
            [delta.piece for delta in deltas if delta.piece.logprob is not None],
        )


def joined(parts: Iterable[Part]) -> list[Part]:
    """With each run of answer, or of reasoning, as one part."""
    whole: list[Part] = []
    for kind, run in groupby(parts, type):
        if kind is ToolCall:
            whole += run
        else:
            whole.append(kind("".join(part.text for part in run)))  # type: ignore
    return whole
