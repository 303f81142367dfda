"""How well a model predicts a text, which may be longer than its context."""

import math
import re
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from expertstream.errors import InputError
from expertstream.generate.many import run_together
from expertstream.generate.scoring import Scores, Scoring
from expertstream.model import Model
from expertstream.text import Tokenizer

MOST_CHARACTERS = 1 << 23  # some two million tokens
_SHARED_ROWS = 8192  # short windows run together, since each pass reads most of the experts
_PIECE = 1 << 15  # characters that are tokenised at once
_BETWEEN_WORDS = re.compile(r"(?<=[^\W\d_])(?= [^\W\d_])")


@dataclass(frozen=True)
class Perplexity:
    perplexity: float
    nll: float  # the mean negative log-probability of a token, in nats
    tokens: int  # that were scored
    window: int
    stride: int


def read_text(path: Path, encoding: str | None) -> str:
    advice = "Save it as UTF-8, or name its encoding, as in --encoding cp1252"
    try:
        with path.open(encoding=encoding or "utf-8-sig") as file:
            text = file.read(MOST_CHARACTERS + 1)
    except LookupError:
        raise InputError(f"there is no text encoding {encoding!r}") from None
    except UnicodeError:
        text = "\0"
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if "\0" in text:
        raise InputError(f"{path} is not {encoding or 'UTF-8'} text. {advice}")
    if len(text) > MOST_CHARACTERS:
        raise InputError(f"{path} may have at most {MOST_CHARACTERS:,} characters; give a part")
    return text


def tokens_of(text: str, tokenizer: Tokenizer) -> "array[int]":
    """With no BOS. It goes piece by piece, since a list of the tokens is nine times the array."""
    tokens, start = array("i"), 0
    while start < len(text):
        cut = _BETWEEN_WORDS.search(text, start + _PIECE)
        end = cut.start() if cut else len(text)
        # A tokenizer may treat a text's start in its own way, so a piece gets what came before.
        before = tokenizer.encode(text[max(0, start - 1) : start], add_bos=False, special=False)
        piece = tokenizer.encode(text[max(0, start - 1) : end], add_bos=False, special=False)
        tokens.extend(piece[len(before) :])
        start = end
    return tokens


def windows(length: int, window: int, stride: int) -> Iterator[tuple[range, int]]:
    """Each window's positions, and how many of its last it scores: all but the first, once each."""
    scored = 1
    while scored < length:
        end = min(length, window if scored == 1 else scored + stride)
        yield range(max(0, end - window), end), end - scored
        scored = end


def measure(
    model: Model,
    tokens: "array[int]",
    window: int,
    stride: int,
    progress: Callable[[int], object],
) -> Perplexity:
    """Each window starts with the BOS, if the model has one. `progress` gets the tokens scored."""
    bos = model.tokenizer.encode("")
    text = array("i", bos) + tokens
    if len(text) < 2:
        raise InputError("the text is too short to score: give at least two tokens")
    total, done, coming = 0.0, 0, windows(len(text), window, stride)
    running: list[Scoring] = []

    def begin(each: tuple[range, int], notify: Callable[[], object]) -> Scoring:
        positions, count = each
        ids = bos + text[positions.start + len(bos) : positions.stop].tolist()
        running.append(Scoring(Scores(ids, known=len(ids) - 1 - count), notify))
        return running[-1]

    def report(*_: int) -> None:
        rows = sum(request.progress[0] for request in running if request.progress)
        progress(done + rows * counted // sum(len(request.tokens) for request in running))

    while group := list(islice(coming, max(1, _SHARED_ROWS // window))):
        counted = sum(count for _, count in group)
        for request in run_together(model._client, begin, group, report):
            total -= math.fsum(request.scores.logprobs[request.scores.known :])
        done += counted
        running.clear()
    nll = total / done
    return Perplexity(math.exp(min(nll, 700)), nll, done, window, stride)
