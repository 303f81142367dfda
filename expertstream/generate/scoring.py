"""Log-probabilities of given tokens. Each row of logits is reduced as it comes, and not kept."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from expertstream.generate.client import Client, PromptProgress
from expertstream.generate.generation import Generation
from expertstream.generate.many import in_groups, run_together
from expertstream.generate.request import Request
from expertstream.generate.sampler import log_probabilities, ranked
from expertstream.state.pages import common_length

MOST_RECENT, MOST_RECENT_VALUES = 64, 1 << 16  # scorings that are remembered, and their entries


class Scores:
    """Entry `n` is about `tokens[n + 1]`, given the tokens before it.

    The first `known` entries are not computed: they are a `leader`'s, which starts alike, or
    nobody wants them.
    """

    def __init__(self, tokens: list[int], top: int = 0, known: int = 0) -> None:
        self.tokens, self.top, self.known = tokens, top, known
        self.logprobs = np.full(len(tokens) - 1, np.nan, np.float32)
        self.top_tokens = np.zeros((len(tokens) - 1, top), np.int32)  # the likeliest, best first
        self.top_logprobs = np.zeros((len(tokens) - 1, top), np.float32)
        self.leader: Scores | None = None

    def add(self, position: int, logits: np.ndarray, vocabulary_size: int | None = None) -> None:
        """The likeliest are sought below `vocabulary_size`: models pad theirs with no tokens."""
        values = log_probabilities(logits)
        self.logprobs[position] = values[self.tokens[position + 1]]
        for rank, (token, value) in enumerate(ranked(values[:vocabulary_size], self.top)):
            self.top_tokens[position, rank], self.top_logprobs[position, rank] = token, value


class RecentScores:
    """The KV cache spares a common start its layers, and this spares it the logits.

    The choices of a question each ask for the scores of the whole question. Logits depend on
    nothing but the tokens before them, so those scores are computed once. Any thread may call it.
    """

    def __init__(self) -> None:
        self._whole: tuple[Scores, ...] = ()  # newest first

    def begin(self, tokens: list[int], top: int = 0, beside: Sequence[Scores] = ()) -> Scores:
        """Those `beside` it are not whole yet, and must be `complete`d before it is."""
        scores = Scores(tokens, top)
        for other in (*self._whole, *beside[-MOST_RECENT:]):
            further = scores.known + 2
            if other.top >= top and other.tokens[:further] == tokens[:further]:
                scores.leader, scores.known = other, common_length(other.tokens, tokens) - 1
        return scores

    def complete(self, scores: Scores) -> Scores:
        """Once its own entries are computed, fill in the others, and remember it."""
        if leader := scores.leader:
            known, top = scores.known, scores.top
            scores.logprobs[:known] = leader.logprobs[:known]
            scores.top_tokens[:known] = leader.top_tokens[:known, :top]
            scores.top_logprobs[:known] = leader.top_logprobs[:known, :top]
            scores.leader = None
        kept = deque([scores, *self._whole[: MOST_RECENT - 1]])
        while sum(len(each.tokens) * (1 + each.top) for each in kept) > MOST_RECENT_VALUES:
            kept.pop()
        self._whole = tuple(kept)
        return scores


class Scoring(Request):
    """For two tokens or more."""

    def __init__(self, scores: Scores, notify: Callable[[], object]) -> None:
        super().__init__(scores.tokens[:-1], notify)
        self.scores, self.position = scores, min(scores.known, self.position)

    @property
    def in_prompt(self) -> bool:
        return True

    def accept(self, logits: np.ndarray) -> None:
        self.scores.add(self.position, logits)
        self.finished = self.position + 1 == len(self.tokens)

    def publish(self) -> None:
        """Its end is its only news."""


class Echo(Generation):
    """Scores its prompt in the passes that read it. It may be for no new tokens at all."""

    def __init__(self, *arguments: Any, scores: Scores | None, **more: Any) -> None:
        super().__init__(*arguments, **more)
        self._scores, self.allowed = scores, max(1, self.allowed)
        if scores:
            self.position = scores.known

    def accept(self, logits: np.ndarray) -> None:
        if self._scores and self.position < len(self._scores.logprobs):
            self._scores.add(self.position, logits, self._vocabulary_size)
        elif self.limit:
            super().accept(logits)
        else:
            self.finished = True


def score_all(
    client: Client,
    recent: RecentScores,
    sequences: Iterable[list[int]],
    progress: PromptProgress | None = None,
) -> Iterator[np.ndarray]:
    """In order, from shared passes."""
    for group in in_groups(sequences):
        all_scores: list[Scores] = []
        for tokens in group:
            all_scores.append(recent.begin(tokens, beside=all_scores))
        run_together(client, Scoring, [s for s in all_scores if len(s.logprobs)], progress)
        yield from [recent.complete(scores).logprobs.copy() for scores in all_scores]
