"""Ctrl-C, delivered at one line after another of our code."""

import itertools
import linecache
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import expertstream
from expertstream.kernels import attention
from expertstream.platform.interrupts import uninterrupted
from tests.faults.helpers import FEEDS, READERS, assert_nothing_held, converse, holdings, store_of

PACKAGE = str(Path(expertstream.__file__).parent)


def can_be_interrupted(file, line):
    """Python looks for signals at calls and loops, never on the way into or out of a handler."""
    before, this = (linecache.getline(file, n).strip() for n in (line - 1, line))
    return not (this.startswith(("with ", "try:")) or before in ("try:", "finally:"))


def interrupt(action, choose):
    """Send a real SIGINT at the first line for which `choose(file, line)`. True if it was sent."""
    sent = []

    def trace(frame, event, argument):
        file, line = frame.f_code.co_filename, frame.f_lineno
        if not file.startswith(PACKAGE):
            return None
        if not sent and event == "line" and can_be_interrupted(file, line) and choose(file, line):
            sent.append(f"{file}:{line}")
            signal.raise_signal(signal.SIGINT)
        return trace

    tracer, handler = sys.gettrace(), signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        assert sent
        print(*sent)  # shown if the test fails
    else:
        assert not sent, f"Ctrl-C was lost at {sent[0]}"
    finally:
        sys.settrace(tracer)
        signal.signal(signal.SIGINT, handler)
    return bool(sent)


def each_line(visits):
    """Chooses every line once for each of these visits to it, in one run after another."""
    done = set()
    while True:
        seen = {}

        def choose(*place, seen=seen):
            seen[place] = visit = seen.get(place, 0) + 1
            if visit in visits and (place, visit) not in done:
                done.add((place, visit))
                return True

        yield choose


def every(stride):
    for nth in itertools.count(1, stride):
        count = itertools.count()
        yield lambda *place, nth=nth, count=count: next(count) == nth


def assert_unlocked(model):
    thread = threading.Thread(target=model.sequence, daemon=True)
    thread.start()
    thread.join(60)
    assert not thread.is_alive()


def in_the_streamed_path(choose):
    parts = ("/store/", "/runtime/", "/moe/streamed", "/moe/lookahead")
    return lambda file, line: any(part in file for part in parts) and choose(file, line)


@pytest.mark.parametrize("io", READERS)
def test_during_a_conversation(small_gguf, clean, io):
    """One reader takes every line, and the others a sample."""
    choices = map(in_the_streamed_path, each_line({2})) if io == "direct" else every(131)
    with expertstream.load(small_gguf, slots=9, io=io, lookahead=True) as model:
        for runs, choose in enumerate(choices):  # noqa: B007
            model.sequence().feed([100, 101])
            sequence = model.sequence()
            if not interrupt(lambda s=sequence: [s.feed(tokens) for tokens in FEEDS], choose):
                break
            assert_unlocked(model)
            assert_nothing_held(store_of(model))
            fed = list(itertools.accumulate(FEEDS, initial=[])).index(list(sequence.tokens))
            for tokens, expected in zip(FEEDS[fed:], clean[fed:], strict=True):
                assert np.array_equal(sequence.feed(tokens), expected)
    assert runs > 10


def test_during_a_resize(small_gguf, clean):
    with expertstream.load(small_gguf, slots=36) as model:
        for runs, choose in enumerate(each_line({1})):  # noqa: B007
            model.resize(slots=36)
            converse(model, [[100, 101, 102, 103]])
            if not interrupt(lambda: model.resize(slots=10), in_the_streamed_path(choose)):
                break
            assert np.array_equal(converse(model), clean)
            assert_nothing_held(store_of(model))
    assert runs > 50


@pytest.mark.parametrize("io", ["direct", "buffered"])
def test_during_close(small_gguf, io):
    before = holdings()
    for runs, choose in enumerate(every(7)):  # noqa: B007
        model = expertstream.load(small_gguf, slots=9, io=io, threads=2)
        model.sequence().feed([1])
        sent = interrupt(model.close, choose)
        model.close()
        assert holdings(collect=False) == before
        if not sent:
            break
    assert runs > 5


def test_during_load(small_gguf, clean):
    def load():
        expertstream.load(small_gguf, slots=9, threads=2).close()

    load()
    before = holdings()
    choices = each_line({1})
    wanted = ("/runtime/runtime.py", "/compute/pool.py")
    for runs, choose in enumerate(choices):  # noqa: B007
        if not interrupt(load, lambda f, n, c=choose: f.endswith(wanted) and c(f, n)):
            break
        assert holdings(collect=False) == before or holdings() == before
    assert runs > 20
    with expertstream.load(small_gguf, slots=9) as model:
        assert np.array_equal(converse(model), clean)


def test_signals_are_held_back_and_not_lost():
    events = []
    previous = signal.signal(signal.SIGTERM, handler := lambda *_: events.append("signal"))
    try:
        with uninterrupted(), uninterrupted():
            signal.raise_signal(signal.SIGTERM)
            events.append("end")
        assert events == ["end", "signal"] and signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, previous)


def test_long_attention_is_cut_into_steps_with_the_same_result(small_gguf, monkeypatch):
    def feed():
        with expertstream.load(small_gguf, threads=1) as model:
            steps = len(model._engine._record(400)._steps)
            return steps, model.sequence().feed([n % 256 for n in range(400)])

    steps, whole = feed()
    monkeypatch.setattr(attention, "STEP_PRODUCTS", 1)
    more_steps, cut = feed()
    assert more_steps > steps and np.array_equal(whole, cut)
