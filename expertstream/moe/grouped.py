"""The path that computes from whole mapped towers, with no store."""

from collections.abc import Mapping

import numpy as np

from expertstream.checkpoint import LayerTowers, tower_files
from expertstream.kernels.activation import Activation
from expertstream.kernels.jit import I64x2, address_of
from expertstream.kernels.tape import Tape
from expertstream.moe.job import Job
from expertstream.moe.path import Path


class Grouped(Path):
    name = "grouped"

    def __init__(self, layers: Mapping[int, LayerTowers], activation: Activation) -> None:
        super().__init__(layers, activation)
        starts = {file: address_of(file.mapped()) for file in tower_files(layers)}
        self._addresses = {
            number: np.column_stack(
                [[starts[file] + offset for file, offset in tower.places] for tower in layer.towers]
            )
            for number, layer in layers.items()
        }

    def _slices(self, layer: int) -> I64x2:
        return self._addresses[layer]

    def _record_start(self, tape: Tape, layer: int, job: Job) -> None:
        pass

    def _record_compute(self, tape: Tape, layer: int, job: Job) -> None:
        job.record_compute()
