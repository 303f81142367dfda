"""Which of a checkpoint's tensors make up each parameter, by transformers' own mapping."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from expertstream.checkpoint import Checkpoint, Tensor
from expertstream.errors import UnsupportedError
from expertstream.integrations.transformers.quantisation import PACKED_SUFFIX

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


@dataclass
class Sources:
    """The tensors of one parameter, in the order in which transformers would convert them."""

    converter: Any = None  # a WeightConverter, unless one tensor is merely renamed
    tensors: list[Tensor] = field(default_factory=list)
    patterns: dict[str, str] = field(default_factory=dict)  # the converter's, by tensor name


def find_sources(checkpoint: Checkpoint, model: Any) -> dict[str, Sources]:
    """By the model's name for them, whether or not it has such a parameter."""
    mapping = get_model_conversion_mapping(model)
    renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
    by_pattern = {pattern: entry for entry in converters for pattern in entry.source_patterns}
    expected, prefix = model.state_dict(), model.base_model_prefix
    found: dict[str, Sources] = defaultdict(Sources)
    for name in sorted(checkpoint.tensors, key=dot_natural_key):
        key = name.removesuffix(PACKED_SUFFIX)
        target, pattern = rename_source_key(key, renamings, converters, prefix, expected)
        if target not in expected and key in expected:
            target, pattern = key, None
        found[target].tensors.append(checkpoint.tensors[name])
        if pattern:
            found[target].converter, found[target].patterns[name] = by_pattern[pattern], pattern
    return dict(found)


def torch_dtype(tensor: Tensor) -> torch.dtype:
    if tensor.type not in _DTYPES:
        raise UnsupportedError(
            f"{tensor.name} has the type {tensor.type}, which we cannot hand to torch. "
            "Use the model's BF16 checkpoint."
        )
    return _DTYPES[tensor.type]


class DenseTensor:
    """What transformers takes for a slice of a safetensors file.

    It reads instead of mapping, or the page cache could take dense weights away for experts.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def get_dtype(self) -> str:
        return self._tensor.type

    def get_shape(self) -> list[int]:
        return list(self._tensor.shape)

    def __getitem__(self, index: Any) -> torch.Tensor:
        values = torch.empty(self._tensor.shape, dtype=torch_dtype(self._tensor))
        place = values.reshape(-1).view(torch.uint8).numpy()
        self._tensor.file.read_into(place, self._tensor.offset)
        return values[index]
