"""Pages and snapshots that outlive the process. They go straight between file and cache."""

import hashlib
from collections.abc import Iterator

import numpy as np

from expertstream.checkpoint import Checkpoint
from expertstream.kernels.attention import PAGE
from expertstream.notices import warn
from expertstream.state.files import VERSION, Entry, Folder, file_bytes, key_after
from expertstream.state.layout import Cache
from expertstream.state.pages import PageTree, common_length
from expertstream.state.snapshots import Snapshot, Snapshots


def root_key(checkpoint: Checkpoint, isa: str) -> str:
    """It leaves out the code and its libraries, so that an upgrade keeps what users stored."""
    return hashlib.sha256(f"{VERSION} {checkpoint.identity} {isa}".encode()).hexdigest()[:32]


class DiskPrefixes:
    def __init__(self, folder: Folder, root: str, cache: Cache) -> None:
        self._folder, self._root, self._cache = folder, root, cache
        self._warned = False

    def load(self, tokens: list[int], have: int, tree: PageTree, snapshots: Snapshots) -> None:
        """Bring in whatever lets `tokens` resume later than position `have`."""
        index, keys = self._folder.index(), self._keys(tokens)
        held = tree.find(tokens)[1]
        pages = list(self._pages_after(held, tokens, keys, index))
        reach = pages[-1][0] if pages else held
        if self._cache.can_rewind:
            self._load_pages(pages, reach, tokens, tree)
            return
        for position, entry in self._states(tokens[:reach], keys, index):
            if position <= have:
                break
            self._load_pages(pages, position, tokens, tree)
            pages.clear()  # an earlier state needs no others
            snapshot = Snapshot(tokens[:position])
            if tree.find(tokens)[1] >= position and snapshots.admit(snapshot):
                if self._folder.read(entry, snapshots.contents(snapshot)):
                    break
                snapshots.held.remove(snapshot)

    def _keys(self, tokens: list[int]) -> list[str]:
        """Each page's parent."""
        keys = [self._root]
        for start in range(0, len(tokens), PAGE):
            keys.append(key_after(keys[-1], tokens[start : start + PAGE]))
        return keys

    def _entries(self, names: list[str]) -> list[Entry]:
        return [entry for name in names if (entry := self._folder.entry(name))]

    def _pages_after(
        self, held: int, tokens: list[int], keys: list[str], index: dict[tuple[str, str], list[str]]
    ) -> Iterator[tuple[int, Entry]]:
        """The pages that carry on from position `held`, each with how far it agrees."""
        for start in range(held - held % PAGE, len(tokens), PAGE):
            wanted = Entry("page", keys[start // PAGE], tokens[start : start + PAGE])
            names = index.get(("page", wanted.parent), [])
            found = [wanted] if wanted.name in names else self._entries(names)
            best = max(found, key=lambda e: common_length(e.tokens, wanted.tokens), default=None)
            end = start + common_length(best.tokens, wanted.tokens) if best else 0
            if best and end > max(held, start):
                yield end, best
            if end < start + PAGE:
                return

    def _states(
        self, tokens: list[int], keys: list[str], index: dict[tuple[str, str], list[str]]
    ) -> Iterator[tuple[int, Entry]]:
        """The snapshots along `tokens` and their positions, latest first."""
        for start in reversed(range(0, len(tokens), PAGE)):
            found = self._entries(index.get(("state", keys[start // PAGE]), []))
            for entry in sorted(found, key=lambda entry: -len(entry.tokens)):
                end = start + len(entry.tokens)
                if tokens[start:end] == entry.tokens:
                    yield end, entry

    def _load_pages(
        self, pages: list[tuple[int, Entry]], stop: int, tokens: list[int], tree: PageTree
    ) -> None:
        tree.follow(tree.find(tokens)[0])
        for end, entry in pages:
            depth = (end - 1) // PAGE
            if depth * PAGE >= stop:
                return
            (page,) = tree.reserve(depth, entry.tokens)
            page.tokens.clear()  # a damaged file spoils what the page had, too
            if not self._folder.read(entry, self._parts(page.number, len(entry.tokens))):
                return
            tree.commit(depth, entry.tokens)

    def _parts(self, page: int, positions: int) -> list[np.ndarray]:
        whole = [entries.array[page] for entries in self._cache.paged]
        return whole if positions == PAGE else [head[:positions] for part in whole for head in part]

    def save(self, tokens: list[int], tree: PageTree, snapshots: Snapshots) -> None:
        """Write what the folder lacks of `tokens`, from their start and as far as fits."""
        pages, length = tree.find(tokens)
        tokens, keys = tokens[:length], self._keys(tokens)
        wanted: list[tuple[int, Entry, list[np.ndarray]]] = []

        def entry_at(kind: str, end: int) -> Entry:
            depth = (end - 1) // PAGE
            return Entry(kind, keys[depth], tokens[depth * PAGE : end])

        for depth, page in enumerate(pages):
            end = min(length, (depth + 1) * PAGE)
            wanted.append(
                (end, entry_at("page", end), self._parts(page.number, end - depth * PAGE))
            )
        for snapshot in snapshots.held:
            if snapshot.starts(tokens):
                end = len(snapshot.tokens)
                wanted.append((end, entry_at("state", end), snapshots.contents(snapshot)))

        room, fitting = self._folder.limit, {}
        for _, entry, parts in sorted(wanted, key=lambda item: item[0]):
            if (room := room - file_bytes(parts)) >= 0:
                fitting[entry.name] = entry, parts
        try:
            self._write(fitting)
        except OSError as error:
            if not self._warned:
                self._warned = True
                warn(f"cannot keep prefixes in {self._folder.path}: {error.strerror}")

    def _write(self, wanted: dict[str, tuple[Entry, list[np.ndarray]]]) -> None:
        folder, index = self._folder, self._folder.index()
        present = {name for names in index.values() for name in names}
        missing = [item for name, item in wanted.items() if name not in present]
        folder.make_room(sum(file_bytes(parts) for _, parts in missing), wanted)
        for entry, parts in missing:
            folder.write(entry, parts)
            if entry.kind == "page":
                for other in self._entries(index.get(("page", entry.parent), [])):
                    if entry.tokens[: len(other.tokens)] == other.tokens:
                        folder.remove(other.name)  # the same page, when it was shorter
        folder.touch(list(wanted))
