"""The path that computes from whole mapped towers, with no store."""

from collections.abc import Mapping

import numpy as np

from expertstream.checkpoint import LayerTowers, tower_files
from expertstream.compute.jit import I64x2
from expertstream.compute.tape import Tape
from expertstream.kernels.activation import Activation
from expertstream.moe.dispatch import Dispatch
from expertstream.moe.path import ExpertPath
from expertstream.platform.memory import address_of


class Grouped(ExpertPath):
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

    def _record_start(self, tape: Tape, layer: int, dispatch: Dispatch) -> None:
        pass

    def _record_compute(self, tape: Tape, layer: int, dispatch: Dispatch) -> None:
        dispatch.record_compute()
