"""A model's settings under their GGUF names, checked before any reaches a kernel."""

import math
from collections.abc import Mapping
from typing import Any

from expertstream.checkpoint import Checkpoint
from expertstream.errors import CheckpointError

LARGEST = 1 << 24  # of any count or length

# Where config.json keeps them, unless an architecture says otherwise. The first key present wins.
_CONFIG_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "expert_count": "num_local_experts num_experts",
    "expert_used_count": "num_experts_per_tok",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "tie_word_embeddings": "tie_word_embeddings",
    "rope.freq_base": "rope_parameters.rope_theta rope_theta",
    "rope.scaling.type": "rope_parameters.rope_type rope_scaling.rope_type rope_scaling.type",
    "rope.scaling.factor": "rope_parameters.factor rope_scaling.factor",
    "rope.scaling.original_context_length": "rope_parameters.original_max_position_embeddings "
    "rope_scaling.original_max_position_embeddings",
}


class Hyperparameters:
    def __init__(self, checkpoint: Checkpoint, config_keys: Mapping[str, str]) -> None:
        self._checkpoint, self._config_keys = checkpoint, {**_CONFIG_KEYS, **config_keys}

    def _names(self, key: str) -> list[str]:
        if self._checkpoint.format == "gguf":
            return [f"{self._checkpoint.architecture}.{key}"]
        return self._config_keys.get(key, "").split()

    def get(self, key: str, default: Any = None) -> Any:
        """Unchecked."""
        for name in self._names(key):
            value: Any = self._checkpoint.metadata
            for step in [name] if self._checkpoint.format == "gguf" else name.split("."):
                value = value.get(step) if isinstance(value, Mapping) else None
            if value is not None:
                return value
        return default

    def refuse(self, key: str, expected: str) -> CheckpointError:
        name, value = (self._names(key) or [key])[-1], self.get(key)
        found = "is missing" if value is None else f"is {repr(value)[:60]}"
        return CheckpointError(f"{self._checkpoint.name}: {name} {found}, but must be {expected}.")

    def count(
        self, key: str, default: int | None = None, least: int = 1, most: int = LARGEST
    ) -> int:
        return self._whole(key, self.get(key, default), least, most)

    def count_of_layer(
        self, key: str, layer: int, default: int | None = None, least: int = 1
    ) -> int:
        """For a setting that is one number, or a list with one for each layer."""
        value = self.get(key, default)
        if isinstance(value, list):
            value = value[layer] if layer < len(value) else None
        return self._whole(key, value, least, LARGEST)

    def _whole(self, key: str, value: Any, least: int, most: int) -> int:
        if not isinstance(value, int | float) or not least <= value <= most or value % 1:
            raise self.refuse(key, f"a whole number from {least} to {most}")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        """A positive number. GGUF writes zero for one that is not set."""
        value = self.get(key) or default
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise self.refuse(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            raise self.refuse(key, "true or false")
        return bool(value)
