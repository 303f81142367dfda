"""One layer's routed experts for one batch: its buffers and bound kernels."""

import numpy as np

from expertstream.checkpoint import LayerTowers, Projection
from expertstream.kernels.activation import Activation
from expertstream.kernels.jit import F32x2, I32x1, I32x2, I64x2
from expertstream.kernels.linear import prepare_inputs
from expertstream.kernels.native import input_row_bytes
from expertstream.kernels.tape import EXPERTS, Tape
from expertstream.moe import compute

_TASK_BYTES = 256 << 10  # of weights: they stay in the second-level cache for all the tokens
_NO_BIAS = np.zeros((0, 0), np.float32)


class Job:
    """Making one records the work that precedes the experts. `slices` says where they are."""

    def __init__(
        self,
        tape: Tape,
        layer: LayerTowers,
        activation: Activation,
        slices: I64x2,
        x: F32x2,
        ids: I32x2,
    ) -> None:
        assert x.shape == (len(ids), layer.width)
        self.ids, self.slices = ids, slices
        self._tape, self._layer = tape, layer
        self._pairs = pairs = compute.Pairs(
            tape.new(layer.experts + 1, dtype=np.int32),
            tape.new(ids.size, dtype=np.int32),
            tape.new(*ids.shape, dtype=np.int32),
            tape.new(layer.experts, dtype=np.int32),
            tape.new(3, dtype=np.int64),
        )
        tape.add(compute.sort_pairs.bind(ids, pairs), account=EXPERTS)

        rising = [layer.gate or layer.up, layer.up]
        inputs = prepare_inputs(tape, x, [layer.towers[p.tower].type for p in rising], EXPERTS)
        gate, up = map(self._product, rising, inputs)
        gate = gate if layer.gate else gate._replace(rows=0)
        hidden_bytes = input_row_bytes(layer.towers[layer.down.tower].type, layer.hidden)
        down = self._product(layer.down, tape.new(ids.size, hidden_bytes, dtype=np.uint8))
        self._work = work = tape.new(ids.size, max(layer.width, gate.rows + up.rows))
        self._stages = (
            compute.rise.bind(pairs, slices, gate, up, activation, work),
            compute.hand_over.bind(pairs, down, work),
            compute.descend.bind(pairs, slices, down, np.arange(ids.size, dtype=np.int32), work),
        )
        self.compute_all = compute.compute.bind(
            tape.processor.pool.crew,
            pairs,
            np.array([(stage.address, stage.frame_address) for stage in self._stages]),
            np.array([up.rows, down.rows]),
            np.array([max(16, _TASK_BYTES // product.row_stride) for product in (up, down)]),
        )
        tape.keep(self)

    def _product(self, projection: Projection, inputs: np.ndarray) -> compute.Product:
        tower = self._layer.towers[projection.tower]
        row_bytes = tower.slice_bytes // tower.rows
        return compute.Product(
            self._tape.native.format(tower.type),
            projection.tower,
            projection.first_row * row_bytes,
            projection.row_step * row_bytes,
            projection.rows,
            tower.columns,
            _NO_BIAS if projection.bias is None else projection.bias,
            inputs.view(np.uint8),
        )

    def routed(self) -> I32x1:
        """The distinct experts that the batch needs. Valid until the first `compute`."""
        return self._pairs.experts[: self._pairs.counts[0]]

    def compute(self, experts: list[int]) -> None:
        self._pairs.experts[: len(experts)] = experts
        self.compute_all(len(experts))

    def combine(self, weights: F32x2) -> F32x2:
        """Record the weighted sum of each token's experts, in the router's order."""
        assert weights.shape == self.ids.shape
        out = self._tape.new(len(weights), self._layer.width)
        call = compute.combine.bind(self._pairs, self._work, weights, out)
        self._tape.add(call, len(out), EXPERTS)
        return out
