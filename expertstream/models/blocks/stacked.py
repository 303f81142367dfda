"""Matrices that read the same input, which some files stack into one tensor."""

from dataclasses import replace
from itertools import accumulate, pairwise

from expertstream.kernels.linear import Matrix
from expertstream.models.source import Source


def stacked(source: Source, layer: int, whole: str, columns: int, **rows: int) -> list[Matrix]:
    """The matrices named in `rows`, cut from the one named `whole` if the file has that."""
    weights, block = source.weights, f"blk.{layer}"
    if not weights.has(f"{block}.{whole}.weight"):
        return [weights.matrix(f"{block}.{name}", count, columns) for name, count in rows.items()]
    matrix = weights.matrix(f"{block}.{whole}", sum(rows.values()), columns)
    parts = [slice(*ends) for ends in pairwise(accumulate(rows.values(), initial=0))]
    bias = matrix.bias
    return [
        replace(matrix, packed=matrix.packed[part], bias=None if bias is None else bias[part])
        for part in parts
    ]
