"""Made-up towers and routing, shaped like a real model's."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy as np

from expertstream.errors import SettingsError
from expertstream.settings import format_size

Q4_K, Q6_K = gguf.GGMLQuantizationType.Q4_K, gguf.GGMLQuantizationType.Q6_K

# Any bytes make a valid block once its float16 scales are sane: {byte offset: scale}.
_SCALES = {Q4_K: {0: 1e-4, 2: 7.5e-4}, Q6_K: {208: 1e-4}}

# A router's score is an expert's lasting popularity plus a part that drifts from token to token.
_POPULARITY_SPREAD = 0.8
_DRIFT_CORRELATION = 0.55


@dataclass(frozen=True)
class Shape:
    """By default, four layers of Qwen3-30B-A3B as a Q4_K_M file holds them."""

    layers: int = 4
    experts: int = 128
    routed: int = 8
    width: int = 2048
    hidden: int = 768

    @classmethod
    def of_size(cls, size: int) -> "Shape":
        """About `size` bytes: more layers for more, and below two layers, fewer experts."""
        full = cls()
        layer_bytes = full.experts * full.expert_bytes
        if size >= 2 * layer_bytes:
            return replace(full, layers=round(size / layer_bytes))
        least = 2 * 2 * full.routed * full.expert_bytes
        if size < least:
            raise SettingsError(
                f"experts of {format_size(size)} are too small to tell anything: "
                f"give a --size of {least // 2**20 + 1}M or more"
            )
        return replace(full, layers=2, experts=size // (2 * full.expert_bytes))

    @property
    def slices(self) -> dict[str, tuple[gguf.GGMLQuantizationType, int, int]]:
        """Each projection's type, rows, and bytes per row."""

        def row_bytes(kind: gguf.GGMLQuantizationType, columns: int) -> int:
            return gguf.quant_shape_to_byte_shape((columns,), kind)[0]

        inward = (Q4_K, self.hidden, row_bytes(Q4_K, self.width))
        outward = (Q6_K, self.width, row_bytes(Q6_K, self.hidden))
        return {"gate": inward, "up": inward, "down": outward}

    @property
    def expert_bytes(self) -> int:
        return sum(rows * row_bytes for _, rows, row_bytes in self.slices.values())

    @property
    def tower_bytes(self) -> int:
        return self.layers * self.experts * self.expert_bytes


def write_towers(path: Path, shape: Shape, seed: int = 0) -> None:
    """Write a GGUF that holds only towers, with one slice in memory at a time."""
    writer = gguf.GGUFWriter(path, "qwen3moe")
    writer.add_block_count(shape.layers)
    writer.add_embedding_length(shape.width)
    writer.add_expert_feed_forward_length(shape.hidden)
    writer.add_expert_count(shape.experts)
    writer.add_expert_used_count(shape.routed)
    for layer in range(shape.layers):
        for name, (kind, rows, row_bytes) in shape.slices.items():
            writer.add_tensor_info(
                f"blk.{layer}.ffn_{name}_exps.weight",
                (shape.experts, rows, row_bytes),
                np.dtype(np.uint8),
                shape.experts * rows * row_bytes,
                raw_dtype=kind,
            )
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()

    bits = np.random.SFC64(seed)
    with path.open("ab") as file:
        for _ in range(shape.layers):
            for kind, rows, row_bytes in shape.slices.values():
                file.write(bytes(-file.tell() % writer.data_alignment))
                for _ in range(shape.experts):
                    file.write(random_blocks(bits, kind, rows * row_bytes).data)
        file.flush()
        os.fsync(file.fileno())  # dirty pages cannot be dropped from the page cache


def random_blocks(
    bits: np.random.BitGenerator, kind: gguf.GGMLQuantizationType, size: int
) -> np.ndarray:
    block_bytes = gguf.GGML_QUANT_SIZES[kind][1]
    blocks = bits.random_raw(size // 8 + 1).view(np.uint8)[:size].reshape(-1, block_bytes)
    for offset, scale in _SCALES[kind].items():
        blocks.view(np.float16)[:, offset // 2] = scale
    return blocks


def route(shape: Shape, tokens: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Expert ids and their weights, both [layers, tokens, routed], skewed and with locality."""
    random = np.random.default_rng(seed)
    size = (shape.layers, shape.experts)
    popularity = _POPULARITY_SPREAD * random.standard_normal(size)
    drift = random.standard_normal(size)
    ids = np.empty((shape.layers, tokens, shape.routed), np.int32)
    weights = np.empty(ids.shape, np.float32)
    for token in range(tokens):
        drift *= _DRIFT_CORRELATION
        drift += np.sqrt(1 - _DRIFT_CORRELATION**2) * random.standard_normal(size)
        scores = popularity + drift
        ids[:, token] = np.argsort(-scores)[:, : shape.routed]
        chosen = np.exp(np.take_along_axis(scores, ids[:, token], axis=1))
        weights[:, token] = chosen / chosen.sum(axis=1, keepdims=True)
    return ids, weights
