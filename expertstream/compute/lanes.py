"""Explicit float32 vectors, for kernels whose sums must stay in registers across a loop.

LLVM cuts each into as many registers as the processor needs. Nothing checks bounds.
"""

import functools
from typing import Any

from llvmlite import ir

from expertstream.compute.jit import intrinsic

LANES = 32  # four AVX2 registers: two such sums hide the latency of a multiply-add


def _vector() -> ir.VectorType:
    return ir.VectorType(ir.FloatType(), LANES)


@functools.cache
def _lanes_type() -> Any:
    from numba import types
    from numba.extending import models, register_model

    class Lanes(types.Type):
        pass

    @register_model(Lanes)
    class Model(models.PrimitiveModel):
        def __init__(self, manager: Any, kind: Any) -> None:
            super().__init__(manager, kind, _vector())

    return Lanes("Lanes")


def _start(context: Any, builder: Any, kind: Any, array: Any) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(data, _vector().as_pointer())


@intrinsic
def load(typing_context: Any, array: Any) -> Any:
    """The first LANES values of a float32 array."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_start(context, builder, array, values[0]), align=4)

    return _lanes_type()(array), generate


@intrinsic
def store(typing_context: Any, array: Any, lanes: Any) -> Any:
    from numba import types

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[1], _start(context, builder, array, values[0]), align=4)
        return context.get_dummy_value()

    return types.none(array, lanes), generate


@intrinsic
def spread(typing_context: Any, value: Any) -> Any:
    """One value in every lane."""
    from numba import types

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        one = builder.insert_element(_vector()(None), values[0], ir.IntType(32)(0))
        return builder.shuffle_vector(one, one, ir.VectorType(ir.IntType(32), LANES)(None))

    return _lanes_type()(types.float32), generate


@intrinsic
def times(typing_context: Any, a: Any, b: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.fmul(*values)

    return a(a, b), generate


@intrinsic
def times_plus(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, fused where the processor can."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        name, kind = f"llvm.fmuladd.v{LANES}f32", ir.FunctionType(_vector(), [_vector()] * 3)
        function = builder.module.globals.get(name) or ir.Function(builder.module, kind, name)
        return builder.call(function, values)

    return a(a, b, c), generate
