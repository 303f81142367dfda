"""Guessing a layer's experts one layer early, so that the disk works while torch does.

This goes by the names that most models use. A guess only starts reads, and guesses that prove
wrong stop being read, so a model that differs loses nothing but the overlap.
"""

from dataclasses import dataclass
from typing import Any

import torch

from expertstream.checkpoint import LayerTowers
from expertstream.compute.jit import F32x2, I32x1


@dataclass(frozen=True)
class Guesser:
    router: torch.Tensor  # [experts, width]
    bias: torch.Tensor | None
    gain: torch.Tensor  # from the previous layer's norm to this layer's

    def __call__(self, x: F32x2, k: int) -> I32x1:
        """`x` is one token's input to the previous layer's experts. The likeliest comes first."""
        scores = self.router.mv((torch.from_numpy(x[0]) * self.gain).to(self.router.dtype))
        if self.bias is not None:
            scores = scores.sigmoid() + self.bias
        return scores.topk(min(k, len(scores))).indices.int().numpy()


def find_guesser(model: Any, previous: str, path: str, layer: LayerTowers) -> Guesser | None:
    """`previous` and `path` name two experts modules in a row."""
    block = model.get_submodule(path.rpartition(".")[0]).state_dict()
    routing = {n: t for n, t in block.items() if n.startswith(("gate.", "router."))}
    routers = [t for t in routing.values() if t.shape == (layer.experts, layer.width)]
    if len(routers) != 1:
        return None
    biases = (t.flatten() for n, t in block.items() if n.endswith("e_score_correction_bias"))
    bias = next((t for t in biases if len(t) == layer.experts), None)
    gain = _gain(model, path, layer.width) / _gain(model, previous, layer.width)
    return Guesser(routers[0], bias, gain.nan_to_num(0, 0, 0))


def _gain(model: Any, path: str, width: int) -> torch.Tensor:
    """What the norm before these experts multiplies by, however it keeps that."""
    decoder_layer = model.get_submodule(".".join(path.split(".")[:-2]))
    norm: Any = getattr(decoder_layer, "post_attention_layernorm", None)
    ones = torch.ones(1, 1, width, dtype=model.dtype)
    if type(norm).__name__.endswith("RMSNorm") and [*map(len, norm.parameters())] == [width]:
        return norm(ones).flatten().float()
    return ones.flatten().float()
