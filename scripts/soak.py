"""Run a model for many tokens over a faulty disk, resizing its store, and check every logit.

    python scripts/soak.py MODEL [--tokens 20000] [--seed 0]

A few texts are first run grouped, one token at a time. Then pieces of them are fed again and
again, streamed, as short prompts and as single tokens. Each result must be the same bits, and
memory must stay flat. The seed chooses the texts, the resizes and the faults.
"""

import argparse
import errno
import hashlib
import random
import sys
import time
from collections import Counter
from pathlib import Path

import psutil

import expertstream
from expertstream.errors import ReadError

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.faults.fake_disk import END_OF_FILE, Faults
from tests.faults.helpers import assert_nothing_held, holdings, store_of

TEXTS, LENGTH = 3, 128
DECODED = 26  # tokens of each round that are fed singly
SHARES = (0.002, 0.05, 0.2, 0.5, 0.8)  # of the slices, that the store holds after a resize
MEASURED_AT = 0.2  # memory is compared with the store at this one size
FLAT = 8 << 20


def digest(logits):
    return hashlib.sha256(logits).digest()


def own_memory():
    """Without the pages of libraries, which the system may drop and so hide a leak."""
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def references(path, rng):
    """Texts, with a digest of the logits after each of their tokens."""
    sample = (Path(expertstream.__file__).parent / "bench" / "sample.txt").read_text()
    with expertstream.load(path, stream=False, context=LENGTH) as model:
        tokens, result = model.tokenize(sample), []
        for start in rng.sample(range(len(tokens) - LENGTH), TEXTS):
            text, sequence = tokens[start : start + LENGTH], model.sequence()
            result.append((text, [digest(sequence.feed([token])) for token in text]))
        layers = model._runner.path.layers.values()
        return result, sum(layer.experts * len(layer.towers) for layer in layers)


class Soak:
    def __init__(self, model, slices, rng):
        self.model, self.slices, self.rng = model, slices, rng
        self.faults, self.counts = Faults(rng.random()), Counter()
        self.store, self.real_disk = store_of(model), store_of(model).reader._make_disk

    def resize(self, share):
        self.model.resize(slots=max(1, int(self.slices * share)))
        self.counts["resizes"] += 1

    def round(self, text, expected, faulty):
        rng, sequence, done = self.rng, self.model.sequence(), 0
        self.faults.attach(self.store)
        if not faulty:
            self.store.reader._make_disk = self.real_disk
        decode_from = rng.randrange(len(text) - DECODED)
        while done < len(text):
            stop = decode_from if done < decode_from else len(text)
            single = decode_from <= done < decode_from + DECODED
            count = 1 if single else min(rng.randint(16, 96), stop - done)
            if rng.random() < 0.04:
                self.resize(rng.choice(SHARES))
            logits = self.feed(sequence, text[done : done + count], faulty)
            done += count
            # Tokens that the model had cached are not counted, nor those that it computed twice.
            self.counts.update(tokens=min(count, self.computed), single=int(count == 1), checked=1)
            if digest(logits) != expected[done - 1]:
                sys.exit(f"WRONG LOGITS after {dict(self.counts)}")

    def feed(self, sequence, tokens, faulty):
        self.faults.at_random(0.02)
        if faulty and self.rng.random() < 0.06:
            nth, fault = self.rng.randrange(60), self.rng.choice([errno.EIO, END_OF_FILE])
            self.faults.follow(lambda n, read: fault if n >= nth else None)
        self.cancel_from = self.rng.random() if self.rng.random() < 0.02 else 2
        try:
            return sequence.feed(tokens, self.progress)
        except (ReadError, KeyboardInterrupt) as error:
            if not (faulty if isinstance(error, ReadError) else error.args):
                raise
            self.counts[type(error).__name__] += 1
        self.faults.follow(None)
        self.cancel_from = 2
        assert_nothing_held(self.store)
        return sequence.feed(tokens, self.progress)

    def progress(self, done, total):
        self.computed = total
        if done / total >= self.cancel_from:
            raise KeyboardInterrupt("injected")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng, started = random.Random(arguments.seed), time.monotonic()
    texts, slices = references(arguments.model, rng)
    before, resident = holdings(), []
    with expertstream.load(arguments.model, slots=64, context=LENGTH, lookahead=True) as model:
        soak = Soak(model, slices, rng)
        while soak.counts["tokens"] < arguments.tokens:
            for number in range(2 * TEXTS):
                soak.round(*texts[number % TEXTS], faulty=number % 2)
            soak.resize(MEASURED_AT)
            resident.append(own_memory())
            print(f"{soak.counts['tokens']} tokens, {resident[-1] >> 20} MiB", file=sys.stderr)
        stats = model.stats
    growth = max(resident[1:], default=0) - resident[min(1, len(resident) - 1)]
    print(f"{dict(soak.counts)}, {soak.faults.injected} faults injected\n{stats.line()}")
    print(f"no wrong logit; memory grew by at most {growth / 2**20:.1f} MiB after warming up")
    print(f"{time.monotonic() - started:.0f} s")
    if growth > FLAT or holdings() != before:
        sys.exit(f"LEAK: memory {resident}, holdings {before} then {holdings()}")


if __name__ == "__main__":
    main()
