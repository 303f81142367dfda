"""What the table and a policy share.

A policy only ranks experts; it never sees a slot. After each `observe` the table calls its kernel
with `(layer, ticks, uses)`. The kernel reads so many uses from `ids` and `ages`, and may rewrite
that layer's row of `worth` and any of `bias`. The victim is the idle slice with the least
`worth + bias`.

Time goes in ticks: one for each token of a sequence. Rows of different sequences in one pass are at
the same time, so a pass lasts as many ticks as its longest run of rows, and an expert is used at
most once in a tick.

Since one call changes one row, the table can remember each layer's cheapest expert, and finding a
victim costs O(layers + experts), however many slots there are.
"""

from typing import NamedTuple

import numpy as np

from expertstream.compute.jit import F64x1, F64x2, I32x1, I64x1

# Only the last tokens of a larger batch are shown to the policy, which would forget the others.
MAX_IDS = 1 << 15

# Policies keep |worth + bias| below this. The table uses what lies beyond.
MAX_WORTH = 1e15

# The worth of an expert that is not admitted: its slots are freed as soon as its step ends, so all
# such misses pass through the same few slots.
PASSING = -MAX_WORTH / 2

# Entries of `Ranking.facts`.
NOW = 0  # the batch's last tick, counted over the table's life
PROMPT = 1  # whether the batch is part of a prompt
CAPACITY = 2  # whole experts that the slots hold
LAST_LAYER = 3  # the layer observed last
KEPT = 4  # set by a policy: how much of the capacity a prompt's waves should leave alone
TOP_K = 5  # the experts of one token


class Ranking(NamedTuple):
    ids: I32x1  # [uses], oldest first
    ages: I32x1  # [uses]: how many ticks before the last
    worth: F64x2  # [layer, expert]
    bias: F64x1  # [layer]
    facts: I64x1
    prior: F64x2  # [layer, expert]: the chance per token, from a profile; else all zero
    last_price: F64x1  # [1]: the worth + bias of the latest victim


def new_ranking(layers: int, experts: int, prior: F64x2 | None = None) -> Ranking:
    prior = np.zeros((layers, experts)) if prior is None else np.array(prior, np.float64)
    facts = np.zeros(6, np.int64)
    facts[LAST_LAYER] = layers
    ids = np.zeros(max(MAX_IDS, experts), np.int32)
    return Ranking(ids, ids.copy(), prior - 1.0, np.zeros(layers), facts, prior, np.zeros(1))
