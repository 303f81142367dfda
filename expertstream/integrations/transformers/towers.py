"""Where an experts module's weights lie in the checkpoint.

transformers declares how it converts stored tensors to a module's parameters: stacking, fusing,
interleaving, transposing. We run that very conversion on miniature tensors whose values are their
own positions, and read off where each parameter's rows came from. No operation is known by name.
"""

import copy
import math
from collections.abc import Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from expertstream.checkpoint import LayerTowers, Projection, Tensor, Tower, row_bytes
from expertstream.checkpoint.quantisation import ADVICE, Quantisation, Weight
from expertstream.checkpoint.tensor_types import FLOAT_TYPES
from expertstream.checkpoint.tower_names import ACTIVATION_SCALES
from expertstream.compute.layouts import layout_of
from expertstream.errors import CheckpointError, UnsupportedError
from expertstream.integrations.transformers.sources import Sources

_SMALL_HIDDEN, _SMALL_WIDTH = 4, 6
_FLAGS = ("has_gate", "has_bias", "has_post_expert_norm", "is_transposed", "is_concatenated")


def is_experts_module(module: torch.nn.Module) -> bool:
    """Whether its class went through `use_experts_implementation`, and kept that `forward`."""
    declared = all(flag in vars(module) for flag in _FLAGS)
    return declared and hasattr(type(module).forward, "__wrapped__")


def weight_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def gate_and_up(module: Any, hidden: int) -> tuple[slice, slice]:
    """Their places among the outputs of a gated module's first product."""
    if module.is_concatenated:
        return slice(0, hidden), slice(hidden, None)
    return slice(0, None, 2), slice(1, None, 2)


def with_biases(layer: LayerTowers, module: Any) -> LayerTowers:
    """Biases are small, so transformers loads them as it does dense weights."""
    if not module.has_bias:
        return layer
    rising, down = (getattr(module, f"{name}_bias").detach() for name in weight_names(module))

    def biased(projection: Projection, bias: torch.Tensor) -> Projection:
        return replace(projection, bias=bias.float().contiguous().numpy())

    if layer.gate:
        gate, up = gate_and_up(module, layer.hidden)
        layer, rising = replace(layer, gate=biased(layer.gate, rising[:, gate])), rising[:, up]
    return replace(layer, up=biased(layer.up, rising), down=biased(layer.down, down))


class TowerFinder:
    """For one experts module, while its parameters are still on the meta device."""

    def __init__(self, model: Any, path: str, quantisation: Quantisation, model_name: str) -> None:
        self._model, self._path, self._quantisation = model, path, quantisation
        self._module, self._where = model.get_submodule(path), f"{model_name}, {path}"
        self._experts, width, hidden = self._module.down_proj.shape
        if self._module.is_transposed:
            width, hidden = hidden, width
        self._width, self._hidden = width, hidden
        # Sizes that are equal stay equal, since a conversion may go by shape.
        self._small = {width: _SMALL_WIDTH, hidden: _SMALL_HIDDEN, 2 * hidden: 2 * _SMALL_HIDDEN}
        self._towers: dict[Tower, int] = {}
        self._names: set[str] = set()

    def find(self, sources: Mapping[str, Sources]) -> LayerTowers:
        rising, falling = weight_names(self._module)
        weights, positions = self._trace(rising, sources)
        gate = None
        if self._module.has_gate:
            gate_rows, up_rows = gate_and_up(self._module, _SMALL_HIDDEN)
            gate = self._projection(weights, positions[:, gate_rows], self._hidden)
            positions = positions[:, up_rows]
        up = self._projection(weights, positions, self._hidden)
        down = self._projection(*self._trace(falling, sources), self._width)
        self._claim_the_rest(sources)
        layer = LayerTowers(tuple(self._towers), gate, up, down, frozenset(self._names))
        for projection in filter(None, (gate, up, down)):
            tower, layout = layer.towers[projection.tower], layout_of(layer, projection)
            if layout:
                obstacle = layout.obstacle(tower.columns, projection.first_row, projection.rows)
            else:
                obstacle = None if tower.type in FLOAT_TYPES else f"{tower.type} without scales"
            if obstacle:
                raise self._refusal(f"{obstacle} ({tower.name})")
        return layer

    def _refusal(self, what: str) -> UnsupportedError:
        return UnsupportedError(f"{self._where}: we cannot stream experts with {what}. {ADVICE}")

    def _shrunk(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        if len(shape) not in (2, 3) or not self._small.keys() >= set(shape[-2:]):
            raise CheckpointError(
                f"{self._where}: {name} has shape {list(shape)}, which does not fit experts of "
                f"width {self._width} and hidden size {self._hidden}."
            )
        return (*shape[:-2], self._small[shape[-2]], self._small[shape[-1]])

    def _trace(self, name: str, sources: Mapping[str, Sources]) -> tuple[list[Weight], np.ndarray]:
        """A parameter's tensors, and its values' positions in their miniatures, laid end to end."""
        target = f"{self._path}.{name}"
        if target not in sources:
            raise CheckpointError(f"{self._where}: the checkpoint has no tensor for {name}.")
        found = sources[target]
        weights = [self._quantisation.weight(tensor) for tensor in found.tensors]
        scales = {weight.scales.name for weight in weights if weight.scales}
        weights = [weight for weight in weights if weight.tensor.name not in scales]
        self._names |= scales | {tensor.name for tensor in found.tensors}

        miniatures, start = {}, 0
        for weight in weights:
            shape = self._shrunk(weight.tensor.name, weight.tensor.shape)
            end = start + math.prod(shape)
            values = torch.arange(start, end, dtype=torch.float64).view(shape)
            miniatures[weight.tensor.name], start = values.mT if weight.flipped else values, end
        shape = self._shrunk(target, tuple(getattr(self._module, name).shape))
        converted = self._convert(target, shape, found, miniatures)
        if converted.shape != shape:
            example = weights[0].tensor
            raise CheckpointError(
                f"{self._where}: {len(weights)} tensors like {example.name}, "
                f"{list(example.shape)}, do not make up {name}, "
                f"{list(getattr(self._module, name).shape)}."
            )
        return weights, (converted.mT if self._module.is_transposed else converted).numpy()

    def _convert(
        self, target: str, shape: tuple[int, ...], found: Sources, tensors: dict[str, torch.Tensor]
    ) -> torch.Tensor:
        if found.converter is None:
            if len(tensors) > 1:
                raise CheckpointError(f"{self._where}: {' and '.join(tensors)} are both {target}.")
            return next(iter(tensors.values()))
        converter, expected = copy.deepcopy(found.converter), torch.empty(shape)
        model = SimpleNamespace(get_parameter=lambda name: expected)
        try:
            for name, tensor in tensors.items():
                converter.add_tensor(target, name, found.patterns[name], tensor)
            result = converter.convert(target, model=model, config=self._model.config)[target]
        except Exception as error:  # an operation is anybody's code, and a tensor may be missing
            steps = ", ".join(type(operation).__name__ for operation in converter.operations)
            raise self._refusal(f"{len(tensors)} tensors that fail {steps} ({error})") from error
        return result[0] if isinstance(result, list) else result

    def _projection(self, weights: list[Weight], positions: np.ndarray, rows: int) -> Projection:
        """`positions` is [experts, outputs, inputs]."""
        shapes = [self._shrunk(weight.tensor.name, weight.tensor.shape) for weight in weights]
        starts = np.cumsum([0, *map(math.prod, shapes)])
        origins = positions[:, 0, 0].astype(np.int64)
        owners = np.searchsorted(starts[:-1], origins.clip(0), "right") - 1
        example = weights[owners[0]]
        lines, length = shapes[owners[0]][-2:]
        matrices = (origins - starts[owners]) // (lines * length)
        within = positions - (starts[owners] + matrices * lines * length)[:, None, None]

        stored = np.arange(lines * length).reshape(lines, length)
        # Whole or either half; or every other row. The last figure is the real first row.
        choices = (0, 1, 0), (_SMALL_HIDDEN, 1, self._hidden), (0, 2, 0), (1, 2, 1)
        for transposed in (False, True):
            for small_first, step, first in choices:
                view = (stored.T if transposed else stored)[small_first::step][: within.shape[1]]
                if view.shape == within.shape[1:] and (within == view).all():
                    parts = [(weights[o], int(m)) for o, m in zip(owners, matrices, strict=True)]
                    tower = self._tower([(weight.tensor, matrix) for weight, matrix in parts])
                    scales = self._tower([(weight.scales, matrix) for weight, matrix in parts])
                    assert tower is not None
                    block = example.block
                    return Projection(tower, rows, first, step, None, scales, block, transposed)
        raise self._refusal(f"the order of rows in {example.tensor.name}")

    def _tower(self, parts: list[tuple[Tensor | None, int]]) -> int | None:
        """Each part is an expert's tensor, and which of the matrices stacked in it."""
        present = [(tensor, matrix) for tensor, matrix in parts if tensor]
        if not present:
            return None
        first = present[0][0]
        if len(present) < len(parts) or len({(t.type, t.shape) for t, _ in present}) > 1:
            raise self._refusal(f"tensors like {first.name} that differ from expert to expert")
        rows, columns = first.shape[-2:]
        size = rows * row_bytes(first.type, columns)
        places = tuple((tensor.file, tensor.offset + matrix * size) for tensor, matrix in present)
        tower = Tower(first.name, first.type, rows, columns, size, places)
        return self._towers.setdefault(tower, len(self._towers))

    def _claim_the_rest(self, sources: Mapping[str, Sources]) -> None:
        """A tensor among the experts that nobody uses, such as a zero point, would change them."""
        own = self._module.state_dict(prefix=f"{self._path}.")
        for target, found in sources.items():
            if target.startswith(f"{self._path}.") and target not in own:
                for name in {tensor.name for tensor in found.tensors} - self._names:
                    if not name.endswith(ACTIVATION_SCALES):
                        raise self._refusal(f"the extra tensor {name}")
                    self._names.add(name)
