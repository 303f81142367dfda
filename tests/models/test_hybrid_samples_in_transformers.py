"""The second oracle for the recurrent and sparse samples: their weights in transformers' models."""

import re

import numpy as np
import pytest

import expertstream
from tests.models.samples import TOKENS, all_samples, deepseek2, deepseek4, deepseek32, qwen35moe
from tests.models.test_converted_from_transformers import NAMES as USUAL_NAMES
from tests.models.test_converted_from_transformers import hybrid
from tests.models.test_samples_in_transformers import rope
from tests.tiny import VOCABULARY, relative_errors

pytestmark = pytest.mark.oracle

MAMBA = {"in_proj": "in", "out_proj": "out", "conv1d": "conv1d", "norm": "norm"}
MAMBA |= {"A_log": "a", "D": "d", "dt_bias": "dt.bias"}
COMPRESSOR = {"kv_proj": "kv", "gate_proj": "gate", "kv_norm": "norm", "position_bias": "ape"}
# Theirs, and ours. Several of ours are joined by rows.
NAMES = {
    **{theirs: ours.removesuffix(".weight") for theirs, ours in USUAL_NAMES.items()},
    **{f"mamba.{theirs}": f"ssm_{ours}" for theirs, ours in MAMBA.items()},
    **{f"self_attn.compressor.{a}": f"attn_compressor_{b}" for a, b in COMPRESSOR.items()},
    **{
        f"self_attn.compressor.indexer.{a}": f"indexer_compressor_{b}"
        for a, b in COMPRESSOR.items()
    },
    **{f"{a}_hc.{b}": f"hc_{a}_{b}" for a in ("attn", "ffn") for b in ("fn", "base", "scale")},
    **{f"hc_head.hc_{x}": f"output_hc_{x}" for x in ("fn", "base", "scale")},
    **{f"self_attn.indexer.{x}": f"indexer.{x}" for x in ("q_proj", "k_proj", "q_norm", "k_norm")},
    **{f"self_attn.forget_gate.f_{x}_proj": f"ssm_f_{x}" for x in "ab"},
    **{f"self_attn.g_{x}_proj": f"ssm_g_{x}" for x in "ab"},
    **{f"self_attn.o_{x}_proj": f"attn_output_{x}" for x in "ab"},
    **{f"self_attn.{x}_layernorm": f"attn_{x}_norm" for x in "qk"},
    **{f"conv.{x}": f"shortconv.{x}" for x in ("conv", "in_proj", "out_proj")},
    "mlp.experts.gate_up_proj": "ffn_gate_exps ffn_up_exps",
    "mlp.gate_up_proj": "ffn_gate ffn_up",
    "mlp.experts.up_proj": "ffn_up_exps",
    "mlp.shared_experts.gate_up_proj": "ffn_gate_shexp ffn_up_shexp",
    "mlp.gate.tid2eid": "ffn_gate_tid2eid",
    "mlp.router": "ffn_gate_inp",
    "mlp.expert_bias": "exp_probs_b.bias",
    "mlp.fc1_latent_proj": "ffn_latent_down",
    "mlp.fc2_latent_proj": "ffn_latent_up",
    "mlp.w1": "ffn_gate",
    "mlp.w2": "ffn_down",
    "mlp.w3": "ffn_up",
    "shared_mlp.input_linear": "ffn_gate_shexp ffn_up_shexp",
    "shared_mlp.output_linear": "ffn_down_shexp",
    "linear_attn.in_proj_qkvz": "ssm_in",
    "linear_attn.in_proj_ba": "ssm_ba",
    "self_attn.sinks": "attn_sinks",
    "self_attn.out_proj": "attn_output",
    "self_attn.kv_proj": "attn_kv",
    "self_attn.kv_norm": "attn_kv_a_norm",
    "self_attn.q_a_norm": "attn_q_a_norm",
    "self_attn.b_proj": "ssm_beta",
    "self_attn.o_norm": "ssm_norm",
    "self_attn.conv1d": "ssm_conv1d_q ssm_conv1d_k ssm_conv1d_v",
    "self_attn.forget_gate.dt_bias": "ssm_dt.bias",
    "self_attn.forget_gate.A_log": "ssm_a",
    "self_attn.indexer.wq_b": "indexer.attn_q_b",
    "self_attn.indexer.wk": "indexer.attn_k",
    "self_attn.indexer.weights_proj": "indexer.proj",
    "self_attn.indexer.index_kpool_compress_ape": "indexer_compressor_ape",
    "self_attn.indexer.index_kpool_compress_gate": "indexer_compressor_gate",
    "self_attn.compressor.indexer.q_b_proj": "indexer.attn_q_b",
    "self_attn.compressor.indexer.scorer.weights_proj": "indexer.proj",
    "embeddings": "token_embd",
    "norm_f": "output_norm",
    "embedding_norm": "token_embd_norm",
    "operator_norm": "attn_norm",
    "ffn_norm": "ffn_norm",
}
ROUTING = {"n_routed_experts": 8, "routed_scaling_factor": 2.5, "n_group": 1, "topk_group": 1}
LATENT = ROUTING | {
    "num_key_value_heads": 4,
    "kv_lora_rank": deepseek2.RANK,
    "q_lora_rank": deepseek32.Q_RANK,
    "qk_nope_head_dim": deepseek2.UNTURNED,
    "qk_rope_head_dim": deepseek2.TURNED,
    "v_head_dim": deepseek2.VALUE,
    "mlp_layer_types": ["dense", "sparse"],
}
INDEXER = {
    "index_n_heads": deepseek32.INDEX_HEADS,
    "index_head_dim": deepseek32.INDEX_SIZE,
    "index_topk": 72,
}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
DELTA = {"linear_head_dim": 40, "linear_num_heads": 4}
CONNECTIONS = {"hc_sinkhorn_iters": 3, "hc_eps": 0.01, "swiglu_limit": 1.0}
LINEAR, FULL, SLIDING, INDEXED = (
    f"{x}_attention" for x in ("linear", "full", "sliding", "indexed")
)
CASES = {
    "qwen3next": (
        "qwen3_next",
        hybrid(
            32,
            num_hidden_layers=3,
            layer_types=[LINEAR, FULL, LINEAR],
            **rope(partial_rotary_factor=0.5),
        ),
    ),
    "qwen3vlmoe": (
        "qwen3_vl_moe_text",
        {"num_experts": 8, "head_dim": 16, **rope(mrope_section=[3, 3, 2])},
    ),
    "deepseek32": (
        "deepseek_v32",
        LATENT
        | INDEXER
        | {"n_group": 4, "topk_group": 2}
        | rope(**YARN, mscale=1.0, mscale_all_dim=1.0),
    ),
    "glm_dsa": ("glm_moe_dsa", LATENT | INDEXER | {"indexer_types": ["full", "shared"]} | rope()),
    "deepseek4": (
        "deepseek_v4",
        INDEXER
        | CONNECTIONS
        | {
            "n_routed_experts": 8,
            "routed_scaling_factor": 2.5,
            "intermediate_size": 48,
            "num_key_value_heads": 1,
            "head_dim": deepseek4.HEAD,
            "q_lora_rank": deepseek32.Q_RANK,
            "layer_types": [SLIDING, "compressed_sparse_attention", "heavily_compressed_attention"],
            "mlp_layer_types": ["hash_moe", "moe", "moe"],
            "sliding_window": 24,
            "o_groups": deepseek4.GROUPS,
            "o_lora_rank": deepseek4.OUT_RANK,
            "index_topk": 12,
            "rope_theta": 500.0,
            "compress_rope_theta": 2000.0,
            "partial_rotary_factor": 16 / deepseek4.HEAD,
            "rope_parameters": YARN,
        },
    ),
    "glm5_next": (
        "glm5_next_text",
        LATENT
        | INDEXER
        | DELTA
        | CONNECTIONS
        | {
            "qk_rope_head_dim": 0,
            "index_kpool": 4,
            "layer_types": [LINEAR, INDEXED, INDEXED],
            "indexer_types": ["full", "full", "shared"],
            "mlp_layer_types": ["dense", "sparse", "sparse"],
        },
    ),
    "nemotron_h_moe": (
        "nemotron_h",
        ROUTING
        | {
            "layers_block_type": [LINEAR, "moe", FULL, "moe"],
            "head_dim": 16,
            "ssm_state_size": 16,
            "mamba_num_heads": 4,
            "mamba_head_dim": 40,
            "n_groups": 2,
            "moe_shared_expert_intermediate_size": 40,
            "moe_latent_size": 32,
        },
    ),
    "flint": (
        "flint",
        {
            "num_experts": 8,
            "head_dim": 16,
            "shared_expert_intermediate_size": 48,
            "mlp_only_layers": [0],
            "sliding_window": 24,
            "layer_types": [SLIDING, FULL],
            **rope(),
        },
    ),
    "mimo2": (
        "mimo_v2_flash",
        {
            "n_routed_experts": 8,
            "num_key_value_heads": 1,
            "head_dim": 48,
            "v_head_dim": 32,
            "sliding_window": 24,
            "layer_types": [FULL, SLIDING],
            "mlp_layer_types": ["dense", "sparse"],
            "rope_parameters": {
                kind: rope(rope_theta=base, partial_rotary_factor=0.334)["rope_parameters"]
                for kind, base in {FULL: 500.0, SLIDING: 100.0}.items()
            },
        },
    ),
    "minimax_m3": (
        "minimax_m3_vl_text",
        {
            "num_local_experts": 8,
            "routed_scaling_factor": 2.5,
            "head_dim": 32,
            "intermediate_size": 48,
            "dense_intermediate_size": 80,
            "shared_intermediate_size": 48,
            "layer_types": [FULL, INDEXED],
            "mlp_layer_types": ["dense", "sparse"],
            "index_n_heads": 2,
            "index_head_dim": 32,
            "index_block_size": 16,
            "index_topk_blocks": 5,
            "index_local_blocks": 2,
            **rope(partial_rotary_factor=0.5),
        },
    ),
    "kimi_linear": (
        "kimi_linear",
        LATENT
        | DELTA
        | {"q_lora_rank": None, "num_local_experts": 8, "layer_types": [LINEAR, FULL]},
    ),
    "granitehybrid": (
        "granitemoehybrid",
        {
            "intermediate_size": 48,
            "shared_intermediate_size": 40,
            "layer_types": [LINEAR, FULL],
            "mamba_n_heads": 4,
            "mamba_d_state": 32,
            "attention_multiplier": 0.4,
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.7,
            "logits_scaling": 2.0,
        },
    ),
    "lfm2moe": (
        "lfm2_moe",
        {"num_experts": 8, "num_dense_layers": 1, "layer_types": ["conv", FULL], **rope()},
    ),
}


def within_their_reach(sample):
    """Leave out what llama.cpp allows and transformers does not."""
    if sample.architecture == "flint":
        sample.settings["expert_weights_scale"] = 1.0
        del sample.tensors["blk.1.exp_probs_b.bias"]
    if sample.architecture == "granitehybrid":  # one group, as in the published models
        sample.settings |= {"ssm.group_count": 1, "ssm.state_size": 32}
        sample.tensors["blk.0.ssm_norm.weight"] = sample.tensors["blk.0.ssm_norm.weight"].reshape(
            1, -1
        )
    return sample


def unconverted(sample):
    """Undo what llama.cpp's converter splits, joins and adds. Names lose their `.weight`."""
    tensors = {name.removesuffix(".weight"): x for name, x in sample.tensors.items()}
    tensors.setdefault("output", tensors["token_embd"])
    for name, x in list(tensors.items()):
        block, _, role = name.rpartition(".")
        if role == "ssm_a":
            tensors[name] = np.log(-x)
        elif role == "attn_k_b":
            both = [x.swapaxes(1, 2), tensors[f"{block}.attn_v_b"]]
            tensors[f"{block}.attn_kv_b"] = np.concatenate(both, axis=1)
        elif role == "attn_qkv" and sample.architecture == "mimo2":
            for part, rows in zip("qkv", np.split(x, [192, 288]), strict=True):
                tensors[f"{block}.attn_{part}"] = rows
        elif role == "attn_qkv":
            parts = *np.split(x, [64, 128]), tensors[f"{block}.attn_gate"]
            tensors[f"{block}.ssm_in"] = np.hstack(
                [p.reshape(qwen35moe.KEY_HEADS, -1) for p in parts]
            )
        elif (
            "norm" in role
            and role != "ssm_norm"
            and sample.architecture in ("qwen3next", "minimax-m3")
        ):
            tensors[name.replace("post_attention", "ffn")] = x - 1
    return tensors


def our_names(theirs):
    layer, role, bias = re.fullmatch(
        r"(?:model\.)?(?:layers\.(\d+)\.)?(.+?)(?:\.weight|(\.bias))?", theirs
    ).groups("")
    role = re.sub(r"^(feed_forward|block_sparse_moe)", "mlp", role)
    if layer and role == "norm":
        role = "input_layernorm"
    kinds = (role.replace("mixer", kind) for kind in ("mamba", "self_attn", "mlp"))
    names = NAMES[next(filter(NAMES.get, kinds))].split()
    return [f"blk.{layer}.{name}{bias}" if layer else name for name in names]


def reference_logits(sample, model_type, options):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    usual = {
        "vocab_size": VOCABULARY,
        "hidden_size": sample.width,
        "intermediate_size": 80,
        "moe_intermediate_size": sample.hidden,
        "num_hidden_layers": len(sample.layers),
        "num_attention_heads": sample.heads,
        "num_key_value_heads": sample.kv_heads,
        "num_experts_per_tok": 3,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-5,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    config = transformers.AutoConfig.for_model(model_type, **usual | options)
    has_head = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto = transformers.AutoModelForCausalLM if has_head else transformers.AutoModel
    model, tensors = auto.from_config(config, attn_implementation="eager"), unconverted(sample)
    for name, target in model.state_dict().items():
        parts = [tensors[ours] for ours in our_names(name)]
        joined = np.concatenate(parts, axis=int(parts[0].ndim > 2))
        target.copy_(torch.tensor(joined).reshape(target.shape))
    with torch.no_grad():
        out = model.eval()(torch.tensor([TOKENS]), use_cache=False)[0][0].numpy()
    return out if has_head else out @ tensors["output"].T


@pytest.mark.parametrize("name", CASES)
def test_logits_match_transformers(name, tmp_path):
    sample = within_their_reach(all_samples()[name]())
    expected = reference_logits(sample, *CASES[name])
    with expertstream.load(
        sample.write(tmp_path / "m.gguf"), context=len(TOKENS), threads=1
    ) as model:
        sequence = model.sequence()
        errors = relative_errors(np.array([sequence.feed([token]) for token in TOKENS]), expected)
    print(f"{name}: median relative error {np.median(errors):.2g}, largest {errors.max():.2g}")
    assert max(np.median(stretch) for stretch in np.array_split(errors, 4)) <= 0.002
