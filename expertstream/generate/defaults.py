"""The sampling settings that a model's makers put in its files."""

from collections.abc import Mapping
from typing import Any

from expertstream.checkpoint import Checkpoint
from expertstream.errors import InputError
from expertstream.generate.sampler import Sampling
from expertstream.notices import warn
from expertstream.text.from_folder import read_json

# Our name, then the key in a GGUF file and in generation_config.json.
_KEYS = (
    ("temperature", "general.sampling.temp", "temperature"),
    ("top_k", "general.sampling.top_k", "top_k"),
    ("top_p", "general.sampling.top_p", "top_p"),
    ("min_p", "general.sampling.min_p", "min_p"),
    ("repeat_penalty", "general.sampling.penalty_repeat", "repetition_penalty"),
)


def model_sampling(checkpoint: Checkpoint) -> Sampling:
    """Ours, with whatever the model's files say in their place."""
    is_gguf = checkpoint.format == "gguf"
    stated: Mapping[str, Any] = (
        checkpoint.metadata if is_gguf else read_json(checkpoint.folder / "generation_config.json")
    )
    chosen: dict[str, Any] = {}
    for name, gguf_key, json_key in _KEYS:
        if (value := stated.get(key := gguf_key if is_gguf else json_key)) is None:
            continue
        if isinstance(value, float):
            value = round(value, 6)  # so that float32's 0.6 samples as a request's 0.6 does
        if name == "top_k" and value == -1:  # another way to say "off"
            value = 0
        try:
            Sampling(**dict[str, Any]({name: value}))
            chosen[name] = value
        except InputError as error:
            warn(f"ignoring the model's {key}: {error}")
    if stated.get("do_sample") is False:
        chosen["temperature"] = 0
    return Sampling(**chosen)
