from hypothesis import given, settings
from hypothesis import strategies as st

from expertstream.state.pages import PAGE, PageTree


class Pool:
    """A cache in which each position holds all the tokens that led to it."""

    def __init__(self, pages):
        self.cells = [[None] * PAGE for _ in range(pages)]
        self.tree = PageTree(pages, self.copy)

    def copy(self, source, target, positions):
        self.cells[target][:positions] = self.cells[source][:positions]

    def write(self, tokens, fails=False):
        pages, held = self.tree.find(tokens)
        self.tree.follow(pages)
        first = held // PAGE
        self.tree.reserve(first, tokens[first * PAGE :])
        for position in range(len(tokens)):
            page, value = (
                self.cells[self.tree.path[position // PAGE].number],
                tokens[: position + 1],
            )
            if position < held:
                assert page[position % PAGE] == value
            else:
                page[position % PAGE] = None if fails else value
        if not fails:
            self.tree.commit(first, tokens[first * PAGE :])
            assert self.tree.find(tokens)[1] == len(tokens)
        return held


RUNS = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 31, 32, 64])), min_size=1)


@settings(deadline=None)
@given(st.lists(st.tuples(RUNS, st.booleans()), max_size=12))
def test_a_page_holds_what_the_tree_says(requests):
    pool = Pool(4)
    for runs, fails in requests:
        pool.write([token for token, count in runs for _ in range(count)][: 4 * PAGE], fails)
    pool.write([7] * 4 * PAGE)  # no page was lost


def test_the_least_recently_used_conversation_goes_first_and_from_its_end():
    pool, (a, b, c) = Pool(5), ([token] * 2 * PAGE for token in range(3))
    for tokens in (a, b, a, c):
        pool.write(tokens)
    assert [pool.tree.find(tokens)[1] for tokens in (a, b, c)] == [2 * PAGE, PAGE, 2 * PAGE]


def test_a_partly_shared_page_serves_both():
    pool = Pool(2)
    assert [pool.write([0] * 10 + [last] * 5) for last in (1, 2, 1, 2)] == [0, 10, 15, 15]
