"""Small tensors whose axes of length one differ from file to file."""

import numpy as np

from expertstream.models.source import Source


def squeezed(source: Source, name: str, *shape: int) -> np.ndarray:
    """Floats of this shape, whatever axes of length one the file adds or leaves out."""
    found = source.weights.checkpoint.tensors.get(name)
    if found and [n for n in found.shape if n != 1] == [n for n in shape if n != 1]:
        return source.weights.floats(name, *found.shape).reshape(shape)
    return source.weights.floats(name, *shape)
