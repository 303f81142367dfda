"""Rotary position embedding, with linear or YaRN scaling."""

import math
from dataclasses import dataclass

import numpy as np

from expertstream.kernels.jit import F32x2, F64x1
from expertstream.kernels.rotary import rotate, turns
from expertstream.models.forward import Pass
from expertstream.models.source import Source


@dataclass(eq=False)
class Rotary:
    frequencies: F64x1  # radians per position, for each pair
    side_by_side: bool  # a pair is two neighbours; else one value from each half
    magnitude: float = 1.0

    def prepare(self, p: Pass) -> None:
        p.turns[self] = turns(p, p.tokens, p.start, self.frequencies, self.magnitude)

    def __call__(self, p: Pass, x: F32x2, heads: int, skip: int = 0) -> None:
        rotate(p, x, heads, p.turns[self], self.side_by_side, skip)


def head_size(source: Source) -> int:
    heads = source.settings.count("attention.head_count")
    return source.settings.count("attention.key_length", source.width // heads, most=4096)


def rotary(source: Source, side_by_side: bool = False) -> Rotary:
    """The embedding that the model's usual settings describe."""
    settings, most = source.settings, head_size(source)
    size = settings.count("rope.dimension_count", most, most=most)
    if size % 2:
        raise settings.refuse("rope.dimension_count", "even")
    base = settings.number("rope.freq_base", 10000)
    frequencies = base ** (-np.arange(0, size, 2) / size)
    scaling = settings.get("rope.scaling.type", "linear")
    if scaling in ("none", "default"):
        return Rotary(frequencies, side_by_side)
    factor = settings.number("rope.scaling.factor", 1)
    if scaling == "linear":
        return Rotary(frequencies / factor, side_by_side)
    if scaling != "yarn" or base <= 1:
        raise settings.refuse("rope.scaling.type", "none, linear, or yarn with a base above 1")
    trained = settings.count(
        "rope.scaling.original_context_length", settings.count("context_length")
    )

    def pair_that_turns(times: float) -> float:
        return size * math.log(trained / (times * 2 * math.pi)) / (2 * math.log(base))

    # Fast pairs keep their speed, slow ones are stretched by the factor, and a ramp joins them.
    low = max(0, math.floor(pair_that_turns(settings.number("rope.scaling.yarn_beta_fast", 32))))
    high = min(
        size - 1, math.ceil(pair_that_turns(settings.number("rope.scaling.yarn_beta_slow", 1)))
    )
    stretched = np.clip((np.arange(size // 2) - low) / max(high - low, 0.001), 0, 1)
    magnitude = 1 + 0.1 * math.log(max(factor, 1))
    return Rotary(frequencies * (1 - stretched + stretched / factor), side_by_side, magnitude)
