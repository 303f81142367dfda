"""Chooses how many guessed tokens a pass checks, if any, for the most tokens in a second."""

import time

from expertstream.generate.drafts import Guess
from expertstream.generate.request import Request
from expertstream.generate.turn import Turn
from expertstream.runtime.backend import Backend

MOST_DRAFTED = 15  # with the token that is known, they fill the smallest tape for several rows
MARGIN = 1.1  # a draft must promise this much, since chances and costs are both estimates
PRIOR_BASE, PRIOR_PER_ROW = 1.35, 0.23  # what several rows are taken to cost, until measured
PRIOR_WEIGHT = 0.3  # passes, at each end of the line
MEMORY = 0.8  # of a one-row pass's time, for each new one
DRAFT_MEMORY, IDLE_MEMORY = 0.9, 0.998  # of what drafts cost, for each pass with one and without
OUTLIER = 2  # a pass counts as no more than this many times what was expected


class Costs:
    """What a pass of several rows costs, in passes of one: a line, fitted to those that ran.

    When no draft runs, the measurements fade, so that one bad spell does not end drafting for good.
    """

    def __init__(self) -> None:
        self.one_row = 0.0  # seconds
        self._sums = [0.0] * 5  # weighted, of 1, rows, rows², cost and rows * cost
        self._warm = False
        self._fit()

    def of(self, rows: int) -> float:
        return max(1.0, self._base + self._per_row * rows)

    def record(self, rows: int, seconds: float) -> None:
        if rows == 1:
            before = self.one_row or seconds
            self.one_row = MEMORY * before + (1 - MEMORY) * min(seconds, OUTLIER * before)
            self._sums = [IDLE_MEMORY * total for total in self._sums]
        elif self._warm and self.one_row:
            terms = _terms(rows, min(seconds / self.one_row, OUTLIER * self.of(rows)))
            self._sums = [DRAFT_MEMORY * a + b for a, b in zip(self._sums, terms, strict=True)]
        else:
            self._warm = True  # the first such pass also recorded its tape
        self._fit()

    def _fit(self) -> None:
        # The prior gives the line's shape, and the measurements its height. With its far end
        # fixed, cheap shallow drafts would make deep ones look dear, so those would never be tried.
        n, x, _, y, _ = self._sums
        *counts, prior_y, prior_xy = _PRIOR_SUMS
        scale = (y + prior_y / 4) / (PRIOR_BASE * n + PRIOR_PER_ROW * x + prior_y / 4)
        prior = *counts, scale * prior_y, scale * prior_xy
        n, x, xx, y, xy = (a + b for a, b in zip(self._sums, prior, strict=True))
        self._per_row = max(0.0, (n * xy - x * y) / (n * xx - x * x))
        self._base = (y - self._per_row * x) / n


def _terms(rows: int, cost: float) -> tuple[float, ...]:
    return 1, rows, rows * rows, cost, rows * cost


_ENDS = [_terms(rows, PRIOR_BASE + PRIOR_PER_ROW * rows) for rows in (2, MOST_DRAFTED + 1)]
_PRIOR_SUMS = [PRIOR_WEIGHT * sum(terms) for terms in zip(*_ENDS, strict=True)]


def best_draft(guesses: list[Guess], costs: Costs) -> list[int]:
    best, best_speed = list[int](), MARGIN
    for tokens, chances in guesses:
        expected = reached = 1.0
        for depth, chance in enumerate(chances, 1):
            reached *= chance
            expected += reached
            if (speed := expected / costs.of(depth + 1)) > best_speed:
                best, best_speed = tokens[:depth], speed
    return best


class Gate:
    """Only a request that has its passes to itself drafts. In company, real rows fill them."""

    def __init__(self, backend: Backend) -> None:
        settings = backend.runner.settings
        # A trace is of the tokens of a text, and a wrong guess is none of those.
        self._mode = settings.draft if backend.checks_drafts and not settings.trace else "off"
        self._costs = Costs()
        self._began: float | None = None

    def propose(self, ready: list[Request]) -> None:
        """Before a pass."""
        self._began = None
        if self._mode == "off" or len(ready) != 1:
            return
        (request,) = ready
        if not request.answering or request.in_prompt or request.left != 1:
            return
        if guesses := request.guesses(MOST_DRAFTED):
            request.draft = best_draft(guesses, self._costs)
        self._began = time.perf_counter()  # so that finding memory and rolling back count too

    def record(self, turn: Turn) -> None:
        """After it. Under `lookup` costs stay as assumed, so no draft depends on the clock."""
        if self._mode == "auto" and self._began is not None and not turn.prompt:
            self._costs.record(turn.rows, time.perf_counter() - self._began)
