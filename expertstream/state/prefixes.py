"""Decides where a request resumes, and keeps the books while its passes run."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

from expertstream.errors import CheckpointError, ReadError
from expertstream.kernels.attention import PAGE
from expertstream.state.disk import DiskPrefixes
from expertstream.state.layout import Cache
from expertstream.state.pages import PageTree, common_length
from expertstream.state.snapshots import Snapshot, Snapshots

REWRITTEN_TAIL = 8  # a template ends a prompt with a few tokens that the next turn may lack
WINDOW_INTERVAL = 512
WORTH_A_LOOK = 16  # fewer tokens are computed sooner than they are found on disk


class Prefixes:
    """Call `resume` unless the tokens carry on from `held`; then run `batches` under `writing`."""

    def __init__(
        self,
        cache: Cache,
        context: int,
        batch: int,
        snapshots: int | None,
        disk: DiskPrefixes | None,
    ) -> None:
        self._cache, self._batch, self._disk = cache, batch, disk
        self._snapshots = Snapshots(cache, context, snapshots)
        self._forget()

    def _forget(self) -> None:
        self.held: list[int] = []  # what the page table, windows and states stand for
        self._floor = 0  # windows and states can go back no further than this position
        self._answering = False  # `held` ends in an answer
        self._marks: set[int] = set()  # positions at which snapshots are due
        self._tree = PageTree(len(self._cache.pages), self._cache.copy_page)
        self._snapshots.held.clear()
        self._torn = False

    @contextmanager
    def _bookkeeping(self) -> Iterator[None]:
        """Ctrl-C can strike between any two lines. Books left half changed are thrown away."""
        if self._torn:
            self._forget()
        self._torn = True
        yield
        self._torn = False

    def resume(self, tokens: list[int], answering: bool) -> None:
        """Make `held` the longest start of `tokens` that needs no computing, short of the last."""
        usable = tokens[:-1]
        with self._bookkeeping():
            self._snapshots.tick()
            start, snapshot = self._best_start(usable)
            if self._disk and len(usable) - start >= WORTH_A_LOOK:
                self._disk.load(usable, start, self._tree, self._snapshots)
                start, snapshot = self._best_start(usable)
            if snapshot or start < len(self.held):
                self._park(spare=snapshot)
            if snapshot:
                self._snapshots.restore(snapshot)
            if snapshot or not start:
                self._floor = start
            if not start:
                self._cache.reset()
            pages, shared = self._tree.find(usable)
            self._tree.follow(pages[: -(-start // PAGE)])
            self._cache.pages[: len(pages)] = [page.number for page in pages]
            self.held, self._answering = tokens[:start], answering
            # Where this request leaves an earlier one, the next is likely to leave as well.
            self._marks = {shared} if shared - start >= PAGE else set()
            if answering:
                self._marks.add(len(tokens) - REWRITTEN_TAIL)

    def _best_start(self, tokens: list[int]) -> tuple[int, Snapshot | None]:
        paged = self._tree.find(tokens)[1]
        if self._cache.can_rewind:
            return paged, None
        live = min(paged, common_length(self.held, tokens))
        live = live if live >= self._floor else 0
        snapshot = self._snapshots.find(tokens[:paged])
        if snapshot and len(snapshot.tokens) > live:
            return len(snapshot.tokens), snapshot
        return live, None

    def _park(self, spare: Snapshot | None = None) -> None:
        if not self._cache.can_rewind and self._floor <= len(self.held):
            parked = Snapshot(self.held.copy(), parked=True, tentative=self._answering)
            self._snapshots.save(parked, spare)

    def batches(self, tokens: list[int]) -> list[list[int]]:
        """Cut the tokens that follow `held` into passes, and note where snapshots are due."""
        if len(tokens) == 1:
            return [tokens]
        start, cuts = len(self.held), [0]
        marks = sorted(mark - start for mark in self._marks if 0 < mark - start < len(tokens))
        # A window can be copied from anywhere in the last batch; a state only from its end.
        for low, high in pairwise([0, *(marks if self._cache.recurrent else []), len(tokens)]):
            count = -(-(high - low) // self._batch)  # even: a short batch would read as much
            cuts += [low + (high - low) * n // count for n in range(1, count + 1)]
        if self._cache.recurrent:
            self._marks.update(start + cut for cut in cuts[1:-1])
        elif self._cache.rings:
            self._marks.update(range(WINDOW_INTERVAL, start + len(tokens), WINDOW_INTERVAL))
        return [tokens[low:high] for low, high in pairwise(cuts)]

    @contextmanager
    def writing(self, tokens: list[int]) -> Iterator[int]:
        """Bracket a pass, and give its first position. If it fails, its tokens are not held."""
        start = len(self.held)
        first, end = start // PAGE, start + len(tokens)
        from_page_start = self.held[first * PAGE :] + tokens
        with self._bookkeeping():
            for index, page in enumerate(self._tree.reserve(first, from_page_start), first):
                self._cache.pages[index] = page.number
            # The pass overwrites states, and the part of each ring that lies a batch behind.
            self._floor = max(self._floor, end if self._cache.recurrent else end - self._batch)
        try:
            yield start
        except (ReadError, CheckpointError):
            # From weights that were bad, it may have written other bits over shared positions.
            self._torn = len(self._tree.path[first].tokens) > start % PAGE
            raise
        with self._bookkeeping():
            self._tree.commit(first, from_page_start)
            self.held += tokens
            if not self._cache.can_rewind:
                for mark in sorted(mark for mark in self._marks if start < mark <= end):
                    if mark >= self._floor:
                        self._snapshots.save(Snapshot(self.held[:mark]))

    def keep(self, tokens: list[int]) -> None:
        """Put a finished request on disk, if there is a folder for that."""
        if self._disk and not self._torn:
            with self._bookkeeping():
                if tokens == self.held:
                    self._park()
            self._disk.save(tokens, self._tree, self._snapshots)

    def close(self) -> None:
        self._disk = None
        self._snapshots.close()
