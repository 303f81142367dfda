"""The two ways in which large models are published: block-scaled FP8, and packed MXFP4."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from expertstream.checkpoint.contents import Checkpoint, Tensor
from expertstream.checkpoint.hyperparameters import Hyperparameters
from expertstream.errors import CheckpointError, UnsupportedError

PACKED_SUFFIX = "_blocks"  # `x_blocks` and `x_scales` stand for `x`, transposed
ADVICE = "Use the model's BF16, FP8 or MXFP4 checkpoint, or a GGUF of it."
METHODS = ("fp8", "mxfp4")
_MXFP4_BLOCK = 32


@dataclass(frozen=True)
class Weight:
    """One tensor of weights, with types and shapes that count values rather than bytes."""

    tensor: Tensor
    scales: Tensor | None = None
    block: tuple[int, int] = (1, 1)
    flipped: bool = False  # transformers sees the transpose of what is stored


class Quantisation:
    def __init__(self, checkpoint: Checkpoint, methods: Collection[str] = METHODS) -> None:
        self._checkpoint, self._methods = checkpoint, list(methods)
        stated = checkpoint.metadata.get("quantization_config")
        stated = stated or Hyperparameters(checkpoint).get("quantization")
        self.settings = stated if isinstance(stated, Mapping) else None
        self._block = (self.settings or {}).get("weight_block_size")

    def check(self) -> None:
        """Refuse other methods, and quantised tensors that config.json is silent about."""
        for tensor in self._checkpoint.tensors.values():
            if tensor.type.startswith(("F8", "F4")):
                self._require_declared(tensor)
        self._require_served()

    def _require_served(self) -> None:
        if self.settings and (method := self.settings.get("quant_method")) not in self._methods:
            raise UnsupportedError(
                f"{self._checkpoint.name} is quantised with {method or 'an unnamed method'}, "
                f"which cannot be streamed. {ADVICE}"
            )

    def _require_declared(self, tensor: Tensor) -> None:
        if not self.settings:  # transformers would drop the dense weights' scales
            raise CheckpointError(
                f"{self._checkpoint.name}: {tensor.name} is quantised ({tensor.type}), but "
                "config.json has no quantization_config. Download the model again."
            )

    def weight(self, tensor: Tensor) -> Weight:
        scales = self.scales_of(tensor.name)
        if scales is None:
            return Weight(tensor)
        self._require_declared(tensor)
        self._require_served()
        if scales.type == "U8":
            scales = replace(scales, type="F8_E8M0")
        if tensor.name.endswith(PACKED_SUFFIX):
            packed = (*scales.shape, _MXFP4_BLOCK // 2)
            if tensor.type != "U8" or tensor.shape != packed or not scales.shape:
                raise self._misfit(tensor, scales)
            shape = (*scales.shape[:-1], scales.shape[-1] * _MXFP4_BLOCK)
            return Weight(replace(tensor, type="F4", shape=shape), scales, (1, _MXFP4_BLOCK), True)
        if len(tensor.shape) < 2:
            raise self._misfit(tensor, scales)
        if tensor.type == "I8":  # in an FP8 checkpoint, two FP4 values to a byte
            tensor = replace(tensor, type="F4", shape=(*tensor.shape[:-1], 2 * tensor.shape[-1]))
        if scales.shape in (tensor.shape[:-2], (*tensor.shape[:-2], 1)):  # one for each matrix
            scales = replace(scales, shape=(*tensor.shape[:-2], 1, 1))
        return Weight(tensor, scales, self._block_of(tensor, scales))

    def scales_of(self, name: str) -> Tensor | None:
        if name.endswith(PACKED_SUFFIX):
            names = [name.removesuffix(PACKED_SUFFIX) + "_scales"]
        else:
            module = name.removesuffix(".weight")
            names = [f"{name}_scale_inv", f"{name}_scale"]
            names += [f"{module}.scale", f"{module}.qscale_weight"]
        return next(filter(None, map(self._checkpoint.tensors.get, names)), None)

    def _block_of(self, tensor: Tensor, scales: Tensor) -> tuple[int, int]:
        if len(scales.shape) != len(tensor.shape) or scales.shape[:-2] != tensor.shape[:-2]:
            raise self._misfit(tensor, scales)
        (rows, columns), grid = tensor.shape[-2:], scales.shape[-2:]
        match self._block:  # the stated block may hang over the matrix's edges
            case [int(high), int(wide)] if high > 0 and wide > 0:
                if grid == (-(-rows // high), -(-columns // wide)):
                    return high, wide
        if 0 in grid or rows % grid[0] or columns % grid[1]:
            raise self._misfit(tensor, scales)
        return rows // grid[0], columns // grid[1]

    def _misfit(self, tensor: Tensor, scales: Tensor) -> CheckpointError:
        return CheckpointError(
            f"{self._checkpoint.name}: the scales {scales.name}, {list(scales.shape)}, do not fit "
            f"{tensor.name}, {tensor.type} {list(tensor.shape)}. {ADVICE}"
        )
