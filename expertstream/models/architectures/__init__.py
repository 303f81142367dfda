"""One module per architecture, named as GGUF names it, with `_` for `-`.

A module has `build(source) -> Decoder`, and may set:

    ACTIVATION    of the routed experts, if it is not SwiGLU
    MODEL_TYPE    config.json's name for it, if safetensors checkpoints run too; and with it,
    CONFIG_KEYS   settings, and
    TENSOR_NAMES  tensors of a layer, that are not where such checkpoints usually keep them
"""

import pkgutil
from collections.abc import Mapping
from importlib import import_module
from types import ModuleType

from expertstream.checkpoint import Checkpoint, LayerTowers
from expertstream.errors import UnsupportedError
from expertstream.kernels.activation import ACTIVATIONS, Activation
from expertstream.models.decoder import Decoder
from expertstream.models.source import Source


def architectures(format: str) -> dict[str, ModuleType]:
    """By the name that files of this format use."""
    modules = {
        m.name: import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)
    }
    if format == "gguf":
        return {name.replace("_", "-"): module for name, module in modules.items()}
    return {m.MODEL_TYPE: m for m in modules.values() if hasattr(m, "MODEL_TYPE")}


def expert_activation(checkpoint: Checkpoint) -> Activation:
    module = architectures(checkpoint.format).get(checkpoint.architecture)
    return getattr(module, "ACTIVATION", ACTIVATIONS["swiglu"])


def build_decoder(checkpoint: Checkpoint, towers: Mapping[int, LayerTowers]) -> Decoder:
    """Check the model and lay it out. No weight is read."""
    known = architectures(checkpoint.format)
    if checkpoint.architecture not in known:
        raise UnsupportedError(
            f"{checkpoint.name} has the architecture {checkpoint.architecture or 'unstated'!r}, "
            f"which we cannot run from {checkpoint.format}. These work: {', '.join(known)}. "
            "open_experts() serves the experts of any."
        )
    module = known[checkpoint.architecture]
    names = getattr(module, "CONFIG_KEYS", {}), getattr(module, "TENSOR_NAMES", {})
    return module.build(Source(checkpoint, towers, *names))
