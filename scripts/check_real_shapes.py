#!/usr/bin/env python3
"""Decode a few tokens of a model with a published one's shapes, in its smallest budget.

The file is sparse: it is as long as the real one, but its weights are holes, which read as zeros
and take no disk. Only what steers routing is written, so that tokens want different experts.
That shows the memory that a model needs. It says nothing of its speed or its answers.
"""

import argparse
import json
import math
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf.vocab import bytes_to_unicode

import expertstream

Listing = Iterator[tuple[str, str, tuple[int, ...]]]  # name, type, shape
Settings = dict[str, Any]
TOKENS = [1, 2, 3, 4]
COMMON = {"attention.layer_norm_rms_epsilon": 1e-6, "expert_weights_norm": True}


def experts(s: Settings, towers: str, shared: str) -> Listing:
    width, hidden, count = s["embedding_length"], s["expert_feed_forward_length"], s["expert_count"]
    yield "ffn_gate_inp.weight", "F32", (count, width)
    for role, shape in {
        "gate": (hidden, width),
        "up": (hidden, width),
        "down": (width, hidden),
    }.items():
        yield f"ffn_{role}_exps.weight", towers, (count, *shape)
        yield f"ffn_{role}_shexp.weight", shared, shape


def matrices(type: str, **shapes: tuple[int, ...]) -> Listing:
    return ((f"{name}.weight", type, shape) for name, shape in shapes.items())


def norms(**sizes: int) -> Listing:
    return ((f"{name}_norm.weight", "F32", (size,)) for name, size in sizes.items())


QWEN3_NEXT = {
    "vocab_size": 151936,
    "block_count": 48,
    "context_length": 262144,
    "embedding_length": 2048,
    "expert_count": 512,
    "expert_used_count": 10,
    "expert_feed_forward_length": 512,
    "attention.head_count": 16,
    "attention.head_count_kv": 2,
    "attention.key_length": 256,
    "attention.value_length": 256,
    "rope.dimension_count": 64,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 128,
    "ssm.group_count": 16,
    "ssm.time_step_rank": 32,
    "ssm.inner_size": 4096,
}


def qwen3_next(n: int) -> Listing:
    yield from norms(attn=2048, post_attention=2048)
    yield from experts(QWEN3_NEXT, "Q4_K", "Q4_K")
    yield "ffn_gate_inp_shexp.weight", "F32", (2048,)
    if n % 4 == 3:
        yield from norms(attn_q=256, attn_k=256)
        yield from matrices("Q4_K", attn_q=(8192, 2048), attn_k=(512, 2048), attn_v=(512, 2048))
        yield from matrices("Q4_K", attn_output=(2048, 4096))
        return
    yield from norms(ssm=128)
    yield from matrices("Q4_K", attn_qkv=(8192, 2048), attn_gate=(4096, 2048))
    yield from matrices("Q4_K", ssm_ba=(64, 2048), ssm_out=(2048, 4096))
    yield from matrices("F32", ssm_conv1d=(8192, 4))
    yield from ((name, "F32", (32,)) for name in ("ssm_a", "ssm_dt.bias"))


GLM_5 = {
    "vocab_size": 154880,
    "block_count": 78,
    "context_length": 202752,
    "embedding_length": 6144,
    "leading_dense_block_count": 3,
    "expert_count": 256,
    "expert_used_count": 8,
    "expert_shared_count": 1,
    "expert_feed_forward_length": 2048,
    "attention.head_count": 64,
    "attention.q_lora_rank": 2048,
    "attention.kv_lora_rank": 512,
    "attention.key_length_mla": 256,
    "attention.value_length_mla": 256,
    "attention.indexer.head_count": 32,
    "attention.indexer.key_length": 128,
    "attention.indexer.top_k": 2048,
    "rope.dimension_count": 64,
}


def glm_5(n: int) -> Listing:
    yield from norms(attn=6144, ffn=6144, attn_q_a=2048, attn_kv_a=512)
    yield from matrices("Q4_K", attn_q_a=(2048, 6144), attn_q_b=(16384, 2048))
    yield from matrices("Q4_K", attn_kv_a_mqa=(576, 6144), attn_v_b=(64, 256, 512))
    yield from matrices("Q4_K", attn_output=(6144, 16384))
    yield from matrices("Q5_0", attn_k_b=(64, 512, 192))  # its rows are too short for Q4_K
    yield from ((f"indexer.k_norm.{kind}", "F32", (128,)) for kind in ("weight", "bias"))
    yield "indexer.attn_q_b.weight", "Q4_K", (4096, 2048)
    yield "indexer.attn_k.weight", "Q4_K", (128, 6144)
    yield "indexer.proj.weight", "F32", (32, 6144)
    if n < 3:
        wide = 12288, 6144
        yield from matrices("Q4_K", ffn_gate=wide, ffn_up=wide, ffn_down=wide[::-1])
    else:
        yield from experts(GLM_5, "Q4_K", "Q4_K")
        yield "exp_probs_b.bias", "F32", (256,)


STEPS = [0, 0, *[4, 128] * 20, 4]
DEEPSEEK_V4_FLASH = {
    "vocab_size": 129280,
    "block_count": 43,
    "context_length": 1048576,
    "embedding_length": 4096,
    "expert_count": 256,
    "expert_used_count": 6,
    "expert_feed_forward_length": 2048,
    "expert_gating_func": 4,
    "hash_layer_count": 3,
    "swiglu_clamp_exp": [10.0] * 43,
    "attention.head_count": 64,
    "attention.key_length": 512,
    "attention.q_lora_rank": 1024,
    "attention.sliding_window": 128,
    "attention.output_group_count": 8,
    "attention.output_lora_rank": 1024,
    "attention.compress_ratios": STEPS,
    "attention.compress_rope_freq_base": 160000.0,
    "attention.indexer.head_count": 64,
    "attention.indexer.key_length": 128,
    "attention.indexer.top_k": 512,
    "hyper_connection.count": 4,
    "hyper_connection.sinkhorn_iterations": 20,
    "hyper_connection.epsilon": 1e-6,
    "rope.dimension_count": 64,
}


def connection(name: str, gates: int, scales: int) -> Listing:
    shapes = {"fn": (gates, 4 * 4096), "base": (gates,), "scale": (scales,)}
    return ((f"{name}_{part}.weight", "F32", shape) for part, shape in shapes.items())


def compressor(name: str, size: int, step: int) -> Listing:
    wide = 2 * size if step == 4 else size
    yield from ((f"{name}_compressor_{x}.weight", "BF16", (wide, 4096)) for x in ("kv", "gate"))
    yield f"{name}_compressor_ape.weight", "F32", (step, wide)
    yield f"{name}_compressor_norm.weight", "F32", (size,)


def deepseek_v4_flash(n: int) -> Listing:
    yield from norms(attn=4096, ffn=4096, attn_q_a=1024, attn_kv_a=512)
    yield from connection("hc_attn", 24, 3)
    yield from connection("hc_ffn", 24, 3)
    yield "attn_sinks.weight", "F32", (64,)
    yield from matrices("Q8_0", attn_q_a=(1024, 4096), attn_q_b=(32768, 1024), attn_kv=(512, 4096))
    yield from matrices("Q8_0", attn_output_a=(8192, 4096), attn_output_b=(4096, 8192))
    if STEPS[n]:
        yield from compressor("attn", 512, STEPS[n])
    if STEPS[n] == 4:
        yield from compressor("indexer", 128, 4)
        yield "indexer.attn_q_b.weight", "Q8_0", (8192, 1024)
        yield "indexer.proj.weight", "BF16", (64, 4096)
    yield from experts(DEEPSEEK_V4_FLASH, "MXFP4", "Q8_0")
    yield (
        ("ffn_gate_tid2eid.weight", "I32", (129280, 6))
        if n < 3
        else ("exp_probs_b.bias", "F32", (256,))
    )


MODELS = {  # architecture, settings, a layer's tensors, and the type of the output matrix
    "qwen3-next": ("qwen3next", QWEN3_NEXT, qwen3_next, "Q6_K"),
    "deepseek-v4-flash": ("deepseek4", DEEPSEEK_V4_FLASH, deepseek_v4_flash, "Q8_0"),
    "glm-5": ("glm-dsa", GLM_5, glm_5, "Q6_K"),
}


def listing(model: str) -> Listing:
    architecture, settings, layer, output = MODELS[model]
    shape = settings["vocab_size"], settings["embedding_length"]
    yield from matrices("Q8_0", token_embd=shape)
    yield from matrices(output, output=shape)
    yield from norms(output=shape[1])
    if architecture == "deepseek4":
        yield from connection("output_hc", 4, 1)
    for n in range(settings["block_count"]):
        yield from ((f"blk.{n}.{name}", *rest) for name, *rest in layer(n))  # type: ignore[misc]


def contents(
    rng: np.random.Generator, name: str, shape: tuple[int, ...]
) -> Iterator[tuple[int, bytes]]:
    """What of a tensor is not a hole, by offset."""
    if name == "token_embd.weight":
        rows = rng.standard_normal((max(TOKENS) + 1, shape[1]), np.float32)
        yield 0, gguf.quantize(rows, gguf.GGMLQuantizationType.Q8_0).tobytes()
    elif name.endswith("_norm.weight"):
        yield 0, np.ones(shape, np.float32).tobytes()
    elif name.endswith("tid2eid.weight"):
        yield 0, np.array([rng.permutation(256)[: shape[1]] for _ in range(256)], "i4").tobytes()
    elif name.endswith("ffn_gate_inp.weight"):
        for row in rng.choice(shape[0], 32, replace=False):
            yield int(row) * shape[1] * 4, rng.standard_normal(8, np.float32).tobytes()


def write(model: str, path: Path) -> None:
    architecture, settings, *_ = MODELS[model]
    writer = gguf.GGUFWriter(path, architecture)
    adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}
    for key, value in (COMMON | settings).items():
        adders.get(type(value), writer.add_array)(f"{architecture}.{key}", value)
    tokens = [*bytes_to_unicode().values(), "aa"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens + [f"t{n}" for n in range(len(tokens), settings["vocab_size"])])
    writer.add_token_merges(["a a"])
    places, end, rng = [], 0, np.random.default_rng(0)
    for name, type_name, shape in listing(model):
        kind = gguf.GGMLQuantizationType[type_name]
        stored = gguf.quant_shape_to_byte_shape(shape, kind)
        writer.add_tensor_info(name, stored, np.dtype("u1"), math.prod(stored), kind)
        places += [(end + offset, data) for offset, data in contents(rng, name, shape)]
        end += writer.ggml_pad(math.prod(stored), writer.data_alignment)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    start = writer.ggml_pad(path.stat().st_size, writer.data_alignment)
    with path.open("r+b") as file:
        file.truncate(start + end)
        for offset, data in places:
            file.seek(start + offset)
            file.write(data)


def decode(path: str, budget: int, context: int) -> None:
    """In a process of its own, so that its peak memory is the model's."""
    with expertstream.load(path, memory=budget, context=context) as model:
        sequence = model.sequence()
        assert all(np.isfinite(sequence.feed([token])).all() for token in TOKENS)
        read = model.stats.bytes
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    print(f"  decoded {len(TOKENS)} tokens, read {read >> 20} MiB of experts, peak {peak >> 20}M")
    if peak > budget:
        sys.exit("  That is over the budget.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"default: all of {', '.join(MODELS)}")
    parser.add_argument(
        "--plan-only", action="store_true", help="take no memory, and decode nothing"
    )
    parser.add_argument("--decode", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.decode:
        return decode(options.decode[0], *map(int, options.decode[1:]))
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"there is no model named {', '.join(sorted(unknown))}")
    for model in options.models or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            write(model, path := Path(folder, f"{model}.gguf"))
            command = [sys.executable, "-m", "expertstream", "plan", path, "--json", "--memory=64G"]
            plan = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
            budget, context = plan["smallest_budget_bytes"], plan["smallest_budget_context"]
            length, disk = path.stat().st_size / 2**30, path.stat().st_blocks >> 11
            print(
                f"{model}: {length:.1f} GiB, in {disk} MiB of disk; "
                f"smallest budget {budget >> 20}M, with a context of {context}",
                flush=True,
            )
            if not options.plan_only:
                job = map(str, (path, budget, context))
                subprocess.run([sys.executable, __file__, "--decode", *job], check=True)


if __name__ == "__main__":
    main()
