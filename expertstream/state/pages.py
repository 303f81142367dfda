"""Which tokens each page of the KV cache holds. It knows ids and counts, and no keys or values.

Pages form a tree, in which a conversation is a path from the root. A position's keys and values
depend only on the tokens up to it, so writing a shared position again changes no bit.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from expertstream.kernels.attention import PAGE


def common_length(a: list[int], b: list[int]) -> int:
    length = min(len(a), len(b))
    if a[:length] == b[:length]:
        return length
    return next(i for i in range(length) if a[i] != b[i])


@dataclass(eq=False)
class Page:
    number: int  # its place in the cache
    siblings: list["Page"]  # itself included
    tokens: list[int] = field(default_factory=list)  # those whose keys and values are whole
    children: list["Page"] = field(default_factory=list)  # only a full page has any


class PageTree:
    def __init__(self, count: int, copy: Callable[[int, int, int], object]) -> None:
        """`copy(source, target, positions)` copies the start of one page to another."""
        self.path: list[Page] = []  # the conversation in hand, which is never evicted
        self._copy = copy
        self._roots: list[Page] = []
        self._free = list(reversed(range(count)))
        self._idle: dict[Page, None] = {}  # least recently used first, a child before its parent

    def find(self, tokens: list[int]) -> tuple[list[Page], int]:
        """The pages of the longest start of `tokens` that is held, and its length."""
        found: list[Page] = []
        siblings, length = self._roots, 0
        while length == len(found) * PAGE:
            page, shared = _closest(siblings, tokens[length : length + PAGE])
            if not (page and shared):
                break
            found.append(page)
            siblings, length = page.children, length + shared
        return found, length

    def follow(self, pages: Sequence[Page]) -> None:
        """Take in hand a path that `find` gave, or the start of one."""
        for page in reversed(self.path):
            self._idle[page] = None
        self.path = list(pages)
        for page in pages:
            del self._idle[page]

    def reserve(self, first: int, tokens: list[int]) -> list[Page]:
        """Make the path end in pages to which `tokens` can be written, from page `first` on."""
        for page in reversed(self.path[first:]):
            self._idle[page] = None
        del self.path[first:]
        for start in range(0, len(tokens), PAGE):
            siblings = self.path[-1].children if self.path else self._roots
            self.path.append(self._page_for(tokens[start : start + PAGE], siblings))
        return self.path[first:]

    def commit(self, first: int, tokens: list[int]) -> None:
        """What was reserved has been written."""
        for index, page in enumerate(self.path[first:]):
            page.tokens += tokens[index * PAGE + len(page.tokens) : (index + 1) * PAGE]

    def _page_for(self, tokens: list[int], siblings: list[Page]) -> Page:
        closest, shared = _closest(siblings, tokens)
        if closest and shared in (len(tokens), len(closest.tokens)):
            del self._idle[closest]
            return closest
        page = Page(self._take(), siblings, tokens[:shared])
        if closest and shared and closest.number != page.number:  # else it was itself evicted
            self._copy(closest.number, page.number, shared)
        siblings.append(page)
        return page

    def _take(self) -> int:
        if self._free:
            return self._free.pop()
        oldest = next(iter(self._idle))
        del self._idle[oldest]
        oldest.siblings.remove(oldest)
        return oldest.number


def _closest(pages: list[Page], tokens: list[int]) -> tuple[Page | None, int]:
    """The page that shares most with `tokens`; of equals the shortest, which may need no copy."""
    best, rank = None, (0, -1)  # of pages that share nothing, only an empty one is any use
    for page in pages:
        if page.tokens[:1] in ([], tokens[:1]):
            own = common_length(page.tokens, tokens), -len(page.tokens)
            if own > rank:
                best, rank = page, own
    return best, rank[0]
