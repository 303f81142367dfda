"""Prompts on processors without half-precision arithmetic, where torch's products are slow."""

from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_LEAST_TOKENS = 12  # with fewer, widening the weights costs more than it saves
_BAND_WEIGHTS = 1 << 21  # widened at a time


class WidenedProducts(TorchFunctionMode):
    """Within it, linear layers multiply many tokens in float32, a band of rows at a time."""

    @staticmethod
    def pays(dtype: torch.dtype, tokens: int) -> bool:
        native = {
            torch.bfloat16: torch.ops.mkldnn._is_mkldnn_bf16_supported,
            torch.float16: torch.ops.mkldnn._is_mkldnn_fp16_supported,
        }
        return tokens >= _LEAST_TOKENS and dtype in native and not native[dtype]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not functional.linear or kwargs:
            return func(*args, **(kwargs or {}))
        x, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
        if weight.ndim != 2 or not self.pays(x.dtype, x.numel() // x.shape[-1]):
            return func(*args)
        wide, out = x.float(), x.new_empty(*x.shape[:-1], len(weight))
        step = max(1, _BAND_WEIGHTS // weight.shape[1])
        for first in range(0, len(weight), step):
            rows = slice(first, first + step)
            shift = None if bias is None else bias[rows].float()
            out[..., rows] = func(wide, weight[rows].float(), shift)
        return out
