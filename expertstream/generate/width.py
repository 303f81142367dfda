"""How many sequences to decode in one pass, from measured pass times.

Unrelated sequences spoil each other's locality in the store, so a few together can be slower than
each in turn. Then they take turns. What is not in use is tried again now and then.
"""

from dataclasses import dataclass

from expertstream.generate.request import Request

TURN_PASSES = 64
SETTLING, TRIAL = 4, 12  # passes: the first few at a new width find the store as another left it
FIRST_WAIT, LONGEST_WAIT = 8, 512  # passes between trials
MEMORY = 0.8  # of a mean, per pass
MARGIN = 0.95  # a narrower pass makes requests wait, so it must be this much cheaper


@dataclass
class _Cost:
    per_row: float  # seconds
    measured: int  # when, in passes


class Width:
    """Widths within a factor of two of each other count as one."""

    def __init__(self) -> None:
        self._costs: dict[int, _Cost] = {}
        self._passes = self._turns = 0
        self._latest, self._streak = 0, 0  # the last width's class, and how long it has lasted
        self._trial: int | None = None
        self._ready, self._wait, self._next_trial = 0, FIRST_WAIT, 0

    def select(self, decoding: list[Request]) -> list[Request]:
        """Those whose turn it is. A newcomer's comes first, so a short answer never waits long."""
        width = self.choose(len(decoding))
        if width == len(decoding):
            return decoding
        chosen = sorted(decoding, key=lambda request: request.turn)[:width]
        for request in chosen:
            request.passes_in_turn += 1
            if request.passes_in_turn == TURN_PASSES:
                self._turns += 1
                request.turn, request.passes_in_turn = self._turns, 0
        return chosen

    def choose(self, ready: int) -> int:
        if ready.bit_length() != self._ready.bit_length():
            self._trial, self._wait, self._next_trial = None, FIRST_WAIT, self._passes + FIRST_WAIT
        self._ready = ready
        if ready <= 1 or not (self._trial or ready.bit_length() in self._costs):
            return ready
        best = self._best()
        if self._trial is None and self._passes >= self._next_trial:
            # If all together beat one alone, the widths between are no better than both.
            others = {1} if best == ready else {ready, min(2 * best, ready), max(1, best // 2)}
            self._trial = min(others - {best}, key=self._measured)
            self._costs.pop(self._trial.bit_length(), None)
        return min(ready, self._trial or best)

    def _best(self) -> int:
        """Of the widths that are measured, and not on trial."""
        ready, on_trial = self._ready, (self._trial or 0).bit_length()
        widths = [ready, *(1 << n for n in range(ready.bit_length() - 1))]
        known = [w for w in widths if w.bit_length() in self._costs and w.bit_length() != on_trial]

        def cost(width: int) -> float:
            return self._costs[width.bit_length()].per_row / (1 if width == ready else MARGIN)

        return min(known, key=cost, default=ready)

    def _measured(self, width: int) -> int:
        return cost.measured if (cost := self._costs.get(width.bit_length())) else -1

    def record(self, rows: int, seconds: float, disk_wait: float) -> None:
        """A pass of decoded tokens only."""
        kind = rows.bit_length()
        self._passes += 1
        self._latest, self._streak = kind, self._streak + 1 if kind == self._latest else 1
        rival = self._costs.get(self._best().bit_length()) if self._trial else None
        # Settling in can save only the wait for the disk.
        hopeless = bool(rival and (seconds - disk_wait) / rows * MARGIN > 1.25 * rival.per_row)
        if self._streak > SETTLING or hopeless:
            cost = self._costs.setdefault(kind, _Cost(seconds / rows, 0))
            cost.per_row = MEMORY * cost.per_row + (1 - MEMORY) * seconds / rows
            cost.measured = self._passes
        if self._trial and (hopeless or self._streak >= TRIAL):
            tried, self._trial = self._trial, None
            won = self._best().bit_length() == tried.bit_length()
            self._wait = FIRST_WAIT if won else min(LONGEST_WAIT, 8 * self._wait)
            self._next_trial = self._passes + self._wait
