"""A decoded token's step without Python, for a layer whose routed experts are all in their slots.

It makes the same calls on the table as `Streamed` does, so no count and no eviction can differ.
"""

import numpy as np

from expertstream.compute.jit import I32x1, I32x2, I32x3, I64x1, I64x2, invoke, kernel
from expertstream.compute.tape import EXPERTS, Tape
from expertstream.moe.dispatch import Dispatch
from expertstream.moe.kernels import Pairs
from expertstream.store.ranking import PROMPT, Ranking
from expertstream.store.table import Table
from expertstream.store.table_kernels import IN_FLIGHT


@kernel
def run_step(
    layer: int,
    ids: I32x2,
    pairs: Pairs,
    compute: int,
    frame: int,
    entries: I64x2,
    slot: I32x3,
    tally: I64x1,
    ranking: Ranking,
    asked: I32x1,
    allowed: I64x1,
    done: I64x1,
) -> None:
    done[0], count = 0, pairs.counts[0]
    if not allowed[0] or tally[IN_FLIGHT]:  # a slot that is being read would look resident
        return
    for position in range(count):
        asked[position] = expert = pairs.experts[position]
        for part in range(slot.shape[2]):
            if slot[layer, expert, part] < 0:
                return
    for rank in range(ids.shape[1]):
        ranking.ids[rank], ranking.ages[rank] = ids[0, rank], 0
    ranking.facts[PROMPT] = 0
    observe, acquire, release = entries[0], entries[1], entries[2]
    invoke(observe[0], observe[1], layer, 1, ids.shape[1])
    invoke(acquire[0], acquire[1], layer, count, 0)
    invoke(compute, frame, 0, 0, 0)
    invoke(release[0], release[1], layer, count, 0)
    done[0] = 1


class AllResident:
    def __init__(self, table: Table) -> None:
        self._table = table
        self.allowed = np.zeros(1, np.int64)

    def record(self, tape: Tape, layer: int, dispatch: Dispatch) -> None:
        """The step sets `dispatch.done` if it has computed the layer."""
        table = self._table
        if (
            len(dispatch.ids) > 1
            or dispatch.needs_host
            or dispatch.ids.size > len(table.ranking.ids)
        ):
            return
        work = (
            dispatch.ids,
            dispatch.pairs,
            dispatch.compute_all.address,
            dispatch.compute_all.frame_address,
        )
        books = table.entries, table.state.slot, table.state.tally, table.ranking
        call = run_step.bind(
            layer, *work, *books, table.buffers[0].experts, self.allowed, dispatch.done
        )
        tape.add(call, account=EXPERTS)
