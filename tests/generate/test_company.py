"""Each sequence gets the same bits in company as alone, whatever the others do."""

import errno
import random
from collections import Counter

import numpy as np
import pytest

import expertstream
from expertstream.errors import ReadError
from expertstream.generate import admission, scheduler, turn
from expertstream.generate.request import Request
from expertstream.state import blocks
from tests.faults.fake_disk import Faults
from tests.faults.helpers import assert_nothing_held, forget, store_of
from tests.models.samples import all_samples
from tests.tight import load_tight

LENGTH, REQUESTS, MIB = 200, 40, 1 << 20


class Reader(Request):
    """Follows a text. It drafts the next tokens, rightly or not, and may raise."""

    def __init__(self, play, text, start, stop):
        super().__init__(text[:start], lambda: None, bulk=play.rng.random() < 0.3)
        self.play, self.text, self.stop, self.seen = play, text, stop, {}
        self.position = max(0, start - play.rng.choice([1, 1, 1, 3, 70]))
        self.answering = play.rng.random() < 0.5

    @property
    def in_prompt(self):
        return not self.seen

    def accept(self, logits):
        rng = self.play.rng
        self.seen[self.position] = logits.copy()
        if rng.random() < 0.003:
            raise ArithmeticError
        self.finished = self.position + 1 == self.stop
        if not self.finished and self.position + 1 == len(self.tokens):
            self.tokens.append(self.text[len(self.tokens)])

    def publish(self):
        rng = self.play.rng
        self.draft = self.text[len(self.tokens) : self.stop][: rng.choice([0, 0, 1, 5])]
        if self.draft and rng.random() < 0.7:
            self.draft[rng.randrange(len(self.draft))] = 257  # no text has it
            self.play.counts["wrong drafts"] += 1
        self.play.between_passes(self)


class Play:
    """The events come from one seed. How passes are made up also depends on their times."""

    def __init__(self, model, texts, seed):
        self.model, self.texts, self.rng = model, texts, random.Random(seed)
        self.faults = Faults(seed).attach(store_of(model))
        self.readers, self.counts, self.slots = [], Counter(), set()

    @property
    def finished(self):
        return sum(reader.finished for reader in self.readers)

    def join(self, parent=None):
        rng = self.rng
        text = rng.choice(self.texts)
        start = rng.randint(1, LENGTH - 30)
        if parent and len(parent.tokens) < LENGTH - 30:  # a fork, from where it is now
            text, start = parent.text, len(parent.tokens) + rng.choice([0, 0, 2])
            self.counts["forks"] += 1
        self.readers.append(Reader(self, text, start, start + rng.randint(0, 28)))
        self.model._client.submit(self.readers[-1])

    def between_passes(self, reader):
        rng, running = self.rng, [each for each in self.readers if not each.ended]
        self.slots.add(self.model.store_info["slots"])
        if len(self.readers) < REQUESTS and rng.random() < 0.15:
            self.join(reader if rng.random() < 0.4 else None)
        if rng.random() < 0.015:
            self.model._client.cancel(rng.choice(running))
            self.counts["cancelled"] += 1
        if rng.random() < 0.01:  # the disk fails for good for a while
            first, last = sorted(rng.sample(range(30), 2))
            self.faults.follow(lambda n, read: errno.ENXIO if first <= n < last else None)

    def run(self):
        """Until enough have finished, and everything has happened."""
        while not (len(self.counts) == 3 and self.faults.injected and self.finished > REQUESTS / 2):
            assert len(self.readers) < 10 * REQUESTS
            self.model._call(lambda: [self.join() for _ in range(6)])
            while not self.model._call(lambda: all(reader.ended for reader in self.readers)):
                pass


@pytest.fixture
def crowded(monkeypatch):
    """Passes pause at a few rows, and a sample's tiny page costs as much as a real one."""
    for module in (admission, scheduler, turn):
        monkeypatch.setattr(module, "QUICK_ROWS", 24)
    monkeypatch.setattr(blocks, "_segments", lambda size: (1, MIB // 2 if size else 0))


@pytest.mark.parametrize("name", all_samples())
def test_joining_leaving_forking_rollback_cancelling_lending_and_failed_reads(
    sample_gguf, words, crowded, name
):
    texts = [words(1, LENGTH), words(1, 100) + words(2, LENGTH - 100), words(3, LENGTH)]
    with expertstream.load(sample_gguf(name), stream=False, threads=1) as grouped:
        alone = {}
        for text in texts:
            sequence = grouped.sequence()
            alone[id(text)] = [sequence.feed([token]) for token in text]
    with load_tight(
        sample_gguf(name), 22 * MIB, slot_bytes=MIB // 2, context=LENGTH, batch=64
    ) as model:
        play = Play(model, texts, seed=name)
        play.run()
        forget(model)
        assert_nothing_held(store_of(model))
        assert model._call(lambda: model._runner.ledger.lent) == model._runner.plan.held_bytes

    for reader in play.readers:
        assert (
            reader.finished
            or reader.cancelled
            or isinstance(reader.error, ReadError | ArithmeticError)
        ), reader.error
        for position, logits in reader.seen.items():
            assert np.array_equal(logits, alone[id(reader.text)][position])
    assert len(play.slots) > 1
