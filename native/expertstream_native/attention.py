"""The parts of attention that a matrix kernel does not cover, one page of positions at a time."""

from functools import reduce
from operator import add
from typing import Any

from expertstream_native.activations import fold
from expertstream_native.emit import F32, I16, I32, Function, Value, Variable, vector
from expertstream_native.isa import Isa

PAGE = 64  # positions
PADDING = 32  # cached rows are a multiple of this wide
_TAYLOR_OF_EXP = (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0)


def _exp_of_negative(x: Value) -> Value:
    """Exactly one at zero and exactly zero far below, so that masked positions change nothing."""
    x = x.like(-88.0).where(x.compare("<", -88.0), x)
    shifted = x.fma(1.4426950408889634, 1.5 * 2**23 + 127)
    power = shifted - (1.5 * 2**23 + 127)
    rest = power.fma(2.12194440e-4, power.fma(-0.693359375, x))  # ln 2 in two parts
    series = reduce(lambda total, c: total.fma(rest, c), _TAYLOR_OF_EXP[1:], x.like(1 / 720))
    return series * (shifted.view(I32) << 23).view(F32)


def emit_softmax_page(module: Any, isa: Isa) -> None:
    """Turn one query's scores for a page into weights, and rescale what earlier pages gave.

    `state` is the largest score so far and the sum of the weights. Only start:stop is visible.
    """
    function = Function(module, "softmax_page", "*scores start stop *state *out width")
    scores, start, stop, state, out, width = function.arguments
    lanes = isa.float_lanes
    places = [scores + 4 * i for i in range(0, PAGE, lanes)]
    with function.when((stop - start).compare("<", PAGE)):
        for i, place in enumerate(places):
            at = function.constant(vector(I32, lanes), range(lanes * i, lanes * (i + 1)))
            visible = at.compare(">=", start.to(I32)) & at.compare("<", stop.to(I32))
            place.store(place.load(F32, lanes).where(visible, float("-inf")))
    pieces = [place.load(F32, lanes) for place in places]
    before = state.load(F32)
    largest = fold(reduce(Value.maximum, pieces), Value.maximum).maximum(before)
    weights = [_exp_of_negative(piece - largest) for piece in pieces]
    for place, piece in zip(places, weights, strict=True):
        place.store(piece)
    with function.when(largest.compare(">", before)):
        shrink = _exp_of_negative(before - largest)
        state.store(largest)
        (state + 4).store((state + 4).load(F32) * shrink)
        with function.loop(0, width * 4, lanes * 4) as offset:
            (out + offset).store((out + offset).load(F32, lanes) * shrink)
    eights = [eight for piece in weights for eight in piece.split(8)]  # one order at any width
    (state + 4).store((state + 4).load(F32) + fold(reduce(add, eights), add))
    function.finish()


def emit_add_values(module: Any, isa: Isa) -> None:
    """out[q] += sum over p of weights[q, p] * values[p], with float16 values, in order of p.

    Meanwhile it fetches the next page's keys, which no hardware prefetcher could find.
    """
    function = Function(
        module,
        "add_values",
        "*weights queries *values stride positions *out width *upcoming",
    )
    weights, queries, values, stride, positions, out, width, upcoming = function.arguments
    lanes = isa.float_lanes
    for first, size in function.tiles(queries, isa.float_tiles):
        with function.loop(0, width, PADDING) as column:
            places = [
                [out + ((first + q) * width + column + i) * 4 for i in range(0, PADDING, lanes)]
                for q in range(size)
            ]
            sums = [[Variable(place.load(F32, lanes)) for place in row] for row in places]
            with function.loop(0, positions) as p:
                (upcoming + (column * PAGE + p * PADDING) * 2).prefetch(PADDING * 2)
                shares = [(weights + ((first + q) * PAGE + p) * 4).load(F32) for q in range(size)]
                for i in range(PADDING // lanes):
                    piece = isa.widen_halves(
                        (values + p * stride + (column + lanes * i) * 2).load(I16, lanes)
                    )
                    for share, of_query in zip(shares, sums, strict=True):
                        of_query[i].set(piece.fma(share, of_query[i].get()))
            for row, of_query in zip(places, sums, strict=True):
                for place, total in zip(row, of_query, strict=True):
                    place.store(total.get())
    function.finish()


def emit_to_halves(module: Any, isa: Isa) -> None:
    function = Function(module, "to_halves", "*source *out count")
    source, out, count = function.arguments
    for first, size in function.tiles(count, (8, 1)):
        (out + first * 2).store(isa.narrow_to_halves((source + first * 4).load(F32, size)))
    function.finish()
