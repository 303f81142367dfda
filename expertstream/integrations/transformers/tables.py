"""Huge look-up tables stay in the checkpoint, and a look-up reads only its rows."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from transformers.core_model_loading import Concatenate

from expertstream.checkpoint import Tensor
from expertstream.errors import InputError, UnsupportedError
from expertstream.integrations.transformers.sources import Sources, torch_dtype

HUGE_BYTES = 1 << 30


def find_tables(model: Any, sources: Mapping[str, Sources]) -> dict[str, list[Tensor]]:
    """Each table's shards in order, by the path of its module."""
    declared = tuple(
        n for m in model.modules() for n in getattr(m, "_no_placement_params", ()) or ()
    )
    tied = set(itertools.chain(*model.all_tied_weights_keys.items()))
    tables = {}
    for path, module in model.named_modules():
        name = f"{path}.weight"
        if not isinstance(module, torch.nn.Embedding) or name in tied or name not in sources:
            continue
        # Models use the weights of their token embeddings for more than look-ups.
        huge = module.weight.nbytes >= HUGE_BYTES and module is not model.get_input_embeddings()
        if (huge or name.endswith(declared)) and (shards := _shards(sources[name], module.weight)):
            tables[path] = shards
    return tables


def _shards(found: Sources, weight: torch.Tensor) -> list[Tensor] | None:
    """None unless the table is these tensors' rows, end to end. Then it loads as usual."""
    shards = found.tensors
    if converter := found.converter:
        if not all(type(step) is Concatenate and step.dim == 0 for step in converter.operations):
            return None
        shards = sorted(
            shards, key=lambda t: converter.source_patterns.index(found.patterns[t.name])
        )
    # A quantised table needs scales, unless its module takes it as it is and applies them itself.
    stored = {torch_dtype(shard) for shard in shards}
    if len(stored) > 1 or any(dtype.itemsize == 1 and dtype != weight.dtype for dtype in stored):
        return None
    if any(shard.shape[1:] != weight.shape[1:] for shard in shards):
        return None
    return shards if sum(shard.shape[0] for shard in shards) == len(weight) else None


class Table(torch.Tensor):
    """Stands in for an embedding's weight. It has a shape, and serves `embedding` and no more."""

    shards: list[Tensor]

    @classmethod
    def of(cls, meta: torch.Tensor, shards: list[Tensor]) -> "Table":
        table = meta.as_subclass(cls)
        table.shards = shards
        return table

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.embedding:
            return args[1].look_up(args[0])
        if func.__name__ in ("__get__", "__repr__", "__len__", "size", "dim", "numel"):
            return super().__torch_function__(func, types, args, kwargs)
        raise UnsupportedError(f"a look-up table that stays on disk cannot serve {func.__name__}")

    def look_up(self, ids: torch.Tensor) -> torch.Tensor:
        wanted, places = np.unique(ids.numpy().ravel(), return_inverse=True)
        starts = np.cumsum([0, *(shard.shape[0] for shard in self.shards)])
        if len(wanted) and not 0 <= wanted[0] <= wanted[-1] < starts[-1]:
            raise InputError(f"an id is out of range for {self.shards[0].name}")
        rows = torch.empty(len(wanted), self.shape[1], dtype=torch_dtype(self.shards[0]))
        owners = np.searchsorted(starts, wanted, "right") - 1
        targets = rows.view(torch.uint8).numpy()
        for target, owner, row in zip(targets, owners, wanted - starts[owners], strict=True):
            shard = self.shards[owner]
            shard.file.read_into(target, shard.offset + int(row) * len(target))
        return rows[torch.from_numpy(places)].to(self.dtype).view(*ids.shape, self.shape[1])
