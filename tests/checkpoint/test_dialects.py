"""Look-alikes of other programs' files give what llama.cpp's layout of the same weights gives."""

import gguf
import numpy as np
import pytest
from gguf.vocab import bytes_to_unicode

import expertstream
from expertstream.checkpoint import open_checkpoint
from expertstream.text import load_tokenizer
from tests.checkpoint.samples import write_gguf
from tests.models.samples import TOKENS, all_samples, deepseek2

TEXT = "It'S 12345 fooBar  ab\n"
MERGES = ["1 2", "3 4", "12 3", "4 5", "o B", "' S", "t '", "a b"]
OTHER_PARTS = ("v.blk.0.attn_q.weight", "mm.0.weight", "mtp.layers.0.mlp.up_proj.weight", "a.x")


def write(path, sample, **tokenizer):
    if tokenizer.get("model"):
        tokens = [f"<0x{byte:02X}>" for byte in range(256)] + list("12345oB'Stab▁")
    else:
        tokens = list(bytes_to_unicode().values())
    tokens += [merge.replace(" ", "") for merge in MERGES]
    vocabulary = {"model": "gpt2", "tokens": tokens, "merges": MERGES, "eos_token_id": 1}
    keys = {f"{sample.architecture}.{key}": value for key, value in sample.settings.items()}
    keys |= {f"tokenizer.ggml.{key}": value for key, value in (vocabulary | tokenizer).items()}
    return write_gguf(path, sample.tensors, keys, sample.architecture)


def rename(sample, names):
    for old, new in names.items():
        sample.tensors = {name.replace(old, new): x for name, x in sample.tensors.items()}


def gpt_oss(sample):
    sample.architecture = "gptoss"
    del sample.settings["rope.scaling.type"]
    rename(sample, {"attn_output": "attn_out", "sinks.weight": "sinks", "post_attention": "ffn"})
    return {"pre": "gpt-4o"}, {"pre": "default"}


def gpt_oss_fused(sample):
    tensors = sample.tensors
    for block, kind in ((f"blk.{n}", kind) for n in sample.layers for kind in ("weight", "bias")):
        gate, up = (tensors.pop(f"{block}.ffn_{role}_exps.{kind}") for role in ("gate", "up"))
        in_turn = np.stack([gate, up], axis=2).reshape(len(up), -1, *up.shape[2:])
        tensors[f"{block}.ffn_gate_up_exps.{kind}"] = in_turn
        parts = [tensors.pop(f"{block}.attn_{part}.{kind}") for part in "qkv"]
        tensors[f"{block}.attn_qkv.{kind}"] = np.concatenate(parts)
    return gpt_oss(sample)


def glm(sample):
    sample.architecture, settings = "glm4moelite", sample.settings
    for key in ("attention.key_length", "attention.value_length"):
        settings[key], settings[f"{key}_mla"] = settings[f"{key}_mla"], settings[key]
    settings["attention.head_count_kv"] = settings["attention.head_count"]
    ours = {"pre": "glm4", "eot_token_id": 7, "eom_token_id": 9}
    return ours, {"pre": "default", "eos_token_ids": [1, 7, 9]}


def qwen(sample):
    sample.settings |= {
        "rope.dimension_sections": [3, 3, 2],
        "attention.head_count_kv": [n % 2 * sample.kv_heads for n in sample.layers],
        "ssm.v_head_reordered": True,
    }
    rename(sample, {"ssm_dt.bias": "ssm_dt"})
    sample.tensors |= dict.fromkeys(OTHER_PARTS, np.ones((4, 4), np.float32))
    return {"pre": "qwen35"}, {"pre": "qwen35"}


def gemma(sample):
    rename(sample, {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"})
    for n in sample.layers:
        halves = np.split(sample.tensors.pop(f"blk.{n}.ffn_gate_up_exps.weight"), 2, axis=1)
        for role, half in zip(("gate", "up"), halves, strict=True):
            sample.tensors[f"blk.{n}.ffn_{role}_exps.weight"] = half.copy()
    sample.tensors |= dict.fromkeys(OTHER_PARTS, np.ones((4, 4), np.float32))
    return {"model": "gemma4"}, {"model": "llama", "pre": "gemma4"}


def ik(sample):
    for key in ("attention.key_length", "attention.value_length"):
        sample.settings[key] = sample.settings.pop(f"{key}_mla")
    for name in (f"blk.{n}.attn_%s_b.weight" for n in sample.layers):
        k, v = sample.tensors[name % "k"], sample.tensors[name % "v"]
        both = np.concatenate([k.swapaxes(1, 2), v], axis=1).reshape(-1, deepseek2.RANK)
        flat = {name % part: x.reshape(-1, x.shape[2]) for part, x in (("k", k), ("v", v))}
        sample.tensors |= flat | {name % "kv": both}
    return {"pre": "deepseek-v3"}, {"pre": "deepseek-v3"}


def behaviour(path):
    with expertstream.load(path, threads=1) as model:
        tokenizer = model.tokenizer
        return (
            model.sequence().feed(TOKENS[:40]).tolist(),
            model.tokenize(TEXT),
            tokenizer.end_tokens,
        )


@pytest.mark.parametrize(
    ("name", "disguise"),
    [
        ("gpt_oss", gpt_oss),
        ("gpt_oss", gpt_oss_fused),
        ("deepseek2_v3", glm),
        ("qwen35moe", qwen),
        ("gemma4", gemma),
        ("deepseek2_v3", ik),
    ],
)
def test_the_same_logits_and_tokens(tmp_path, name, disguise):
    usual, theirs = all_samples()[name](), all_samples()[name]()
    usual_tokenizer, their_tokenizer = disguise(theirs)
    expected = behaviour(write(tmp_path / "usual.gguf", usual, **usual_tokenizer))
    assert behaviour(write(tmp_path / "theirs.gguf", theirs, **their_tokenizer)) == expected


@pytest.mark.parametrize(
    ("right", "stated"),
    [
        ({"pre": "gpt-4o"}, {"pre": "default"}),
        ({"pre": "glm4"}, {"pre": "default"}),
        ({"model": "gemma4"}, {"model": "llama"}),
    ],
)
def test_the_stated_tokenizers_would_cut_the_text_otherwise(tmp_path, right, stated):
    def ids(tokenizer):
        with open_checkpoint(write(tmp_path / "m", all_samples()["olmoe"](), **tokenizer)) as file:
            return load_tokenizer(file).encode(TEXT)

    assert ids(right) != ids(stated)


def test_open_experts_takes_the_activation_of_ollamas_gpt_oss(tmp_path, sample_gguf):
    sample, x = all_samples()["gpt_oss"](), np.full((1, 64), 0.5, np.float32)
    gpt_oss(sample)
    with (
        expertstream.open_experts(write(tmp_path / "m", sample), threads=1) as theirs,
        expertstream.open_experts(sample_gguf("gpt_oss"), threads=1) as usual,
    ):
        assert np.array_equal(theirs(0, x, [[1]], [[1]]), usual(0, x, [[1]], [[1]]))


def test_translating_keeps_a_files_identity(tmp_path):
    """Stored profiles name their model by it, so it is that of the tensors as they are stored."""
    sample = all_samples()["qwen35moe"]()
    qwen(sample)
    path = write(tmp_path / "m", sample)
    with open_checkpoint(path) as checkpoint:
        assert list(checkpoint.stored) == [tensor.name for tensor in gguf.GGUFReader(path).tensors]
