"""Tiny models in the types that the `gguf` package cannot check for us, with their side scales."""

from pathlib import Path

import numpy as np

from tests.tiny import NEWER_TYPES, qwen3moe, random_weights, write_gguf

RECORDING = Path(__file__).parent / "llama_cpp.npz"
TYPES = ("Q2_0", "F8_E4M3", "NVFP4")


def any_blocks(type):
    blocks = np.random.RandomState(0).randint(0, 256, (256, NEWER_TYPES[type][2]), np.uint8)
    blocks[:, -1] = np.arange(256)
    return blocks


def write(path, type):
    """Every expert is chosen, so that the engines' rounding cannot send them different ways."""
    settings, tensors = qwen3moe(layers=2, experts=4, top_k=4, width=64, hidden=64, only="F32")
    rng = np.random.default_rng(1)
    for name, tensor in list(tensors.items()):
        if isinstance(tensor, tuple) and name.startswith("blk.") and "_inp" not in name:
            shape = tensor[1].shape
            tensors[name] = type, random_weights(rng, type, *shape)
            if type != "Q2_0":
                for kind in ("scale", "input_scale"):
                    factors = rng.uniform(0.3, 1.5, shape[:-2] or 1).astype(np.float32)
                    tensors[name.replace("weight", kind)] = factors
    return write_gguf(path, "qwen3moe", settings, tensors)
