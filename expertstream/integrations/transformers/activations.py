"""What an experts module computes between and after its products: ours if that provably agrees."""

import itertools
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from expertstream.compute.jit import F32x1
from expertstream.integrations.transformers.towers import gate_and_up
from expertstream.kernels.activation import Activation, Curve
from expertstream.moe.hosted import HostActivation, HostNorm

_PROBES = 4096
_CURVES: dict[int, Callable[[torch.Tensor, float], torch.Tensor]] = {
    Curve.SILU: lambda x, steepness: x * torch.sigmoid(steepness * x),
    Curve.GELU_TANH: lambda x, _: functional.gelu(x, approximate="tanh"),
    Curve.GELU: lambda x, _: functional.gelu(x),
    Curve.RELU: lambda x, _: x.relu(),
    Curve.RELU_SQUARED: lambda x, _: x.relu().square(),
}


def activation_of(module: Any, hidden: int, dtype: torch.dtype) -> Activation | HostActivation:
    if known := _recognise(module, hidden):
        return known
    module = weakref.proxy(module)  # it holds the store, which must not keep it alive in turn

    def activate(gate: F32x1 | None, up: F32x1) -> None:
        pair = (torch.from_numpy(x)[None].to(dtype) for x in (up if gate is None else gate, up))
        up[:] = _apply_own(module, *pair)[0].detach().float().numpy()

    return activate


def norm_of(module: Any, dtype: torch.dtype) -> HostNorm | None:
    if not module.has_post_expert_norm:
        return None
    module = weakref.proxy(module)

    def normalise(row: F32x1, expert: int) -> None:
        output = torch.from_numpy(row)[None].to(dtype)
        row[:] = module._apply_post_expert_norm(output, torch.tensor([expert]))[0].detach().float()

    return normalise


def _apply_own(module: Any, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    if not module.has_gate:
        return module.act_fn(up)
    fused = up.new_empty(len(up), 2 * up.shape[1])
    gate_columns, up_columns = gate_and_up(module, up.shape[1])
    fused[:, gate_columns], fused[:, up_columns] = gate, up
    return module._apply_gate(fused)


def _recognise(module: Any, hidden: int) -> Activation | None:
    """Try ours, with the module's own numbers as constants, on rows of the real length."""
    shape, generator = (2, max(2, _PROBES // hidden), hidden), torch.Generator().manual_seed(0)
    signs, sizes = torch.rand(2, *shape, generator=generator, dtype=torch.float32)
    gate, up = (signs - 0.5).sign() * 10 ** (7 * sizes - 2)
    if not module.has_gate:
        gate = up
    try:
        expected = _apply_own(module, gate.clone(), up.clone())
    except RuntimeError:  # it has weights of its own, and takes only their type
        return None
    tolerance = 1e-5 * expected.abs() + 1e-6 * gate.abs() * (up.abs() + 1 if module.has_gate else 1)
    numbers = [float(v) for v in vars(module).values() if type(v) in (int, float) and v > 0]
    curves = [(curve, 1.0) for curve in _CURVES] + [(Curve.SILU, number) for number in numbers]
    for limit, shift, (curve, steepness) in itertools.product([math.inf, *numbers], (0, 1), curves):
        ours = _CURVES[curve](gate.clamp(max=limit), steepness)
        if module.has_gate:
            ours = ours * (up.clamp(-limit, limit) + shift)
        if ((ours - expected).abs() <= tolerance).all():
            return Activation(curve, limit, float(shift), steepness)
    return None
