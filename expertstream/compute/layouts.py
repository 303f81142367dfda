"""The vector routine for weights that are transposed, or whose scales are a tensor of their own."""

from expertstream_native.build import source_digest
from expertstream_native.isa import PORTABLE, Isa
from expertstream_native.layouts import WeightLayout, build, check
from expertstream_native.objects import Library, host
from expertstream_native.self_check import MismatchError

from expertstream.checkpoint import LayerTowers, Projection
from expertstream.compute import compiled
from expertstream.notices import warn


def layout_of(layer: LayerTowers, projection: Projection) -> WeightLayout | None:
    """None for ordinary weights, which the routines of their format serve."""
    if projection.ordinary:
        return None
    return WeightLayout(
        layer.towers[projection.tower].type,
        projection.transposed,
        projection.row_step,
        None if projection.scales is None else layer.towers[projection.scales].type,
        projection.block,
    )


def layout_routine(layout: WeightLayout, isa: Isa) -> int:
    try:
        library = _checked_library(layout, isa)
    except MismatchError as error:
        warn(f"{error}; using the portable one, which is much slower")
        library = _checked_library(layout, PORTABLE)
    return library.address("multiply")


def _checked_library(layout: WeightLayout, isa: Isa) -> Library:
    def build_and_check() -> bytes:
        code = build(layout, isa, host())
        if isa is not PORTABLE:
            check(layout, isa, Library(code), _checked_library(layout, PORTABLE))
        return code

    return compiled.library(f"{layout.name}-{isa.name}", source_digest(), build_and_check)
