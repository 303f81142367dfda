"""What `save_pretrained` writes runs natively, and gives transformers' own float32 logits."""

import re

import numpy as np
import pytest

import expertstream
from expertstream.errors import CheckpointError, UnsupportedError
from expertstream.models.from_transformers import model_types
from tests.integrations import tiny_models
from tests.integrations.tiny_models import plain, rewrite
from tests.tiny import relative_errors

pytestmark = pytest.mark.oracle

IDS = np.random.RandomState(0).randint(2, tiny_models.VOCABULARY, 96).tolist()
ROPE = {"rope_type": "default", "rope_theta": 500.0}
YARN = ROPE | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LATENT_YARN = YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}
GROUPS = {"n_group": 3, "topk_group": 2, "routed_scaling_factor": 1.5}
GRANITE = {"attention_multiplier": 0.3, "embedding_multiplier": 2.0, "residual_multiplier": 0.6}
SPARSE = {"index_topk": 48, "index_n_heads": 16}  # so many heads that no scores tie at zero
GEMMA = {"hidden_size_per_layer_input": 0, "global_head_dim": 48}
# By model type, and after a space what else the case shows. Each has settings for its text model.
CASES = {
    "mixtral": {"sliding_window": None, "rope_parameters": YARN | {"attention_factor": 1.3}},
    "mixtral with a window": {"tie_word_embeddings": True},
    "granitemoeshared": GRANITE | {"logits_scaling": 3.0},
    "olmoe": {"norm_topk_prob": True, "attention_bias": True},
    "qwen2_moe": {"rope_parameters": ROPE | {"rope_type": "linear", "factor": 2.0}},
    "qwen3_moe": {"mlp_only_layers": [1]},
    "minimax_m2": {"rotary_dim": 16},
    "glm4_moe": GROUPS | {"use_qk_norm": True, "attention_bias": True},
    "gpt_oss": {},
    "deepseek_v2": {"q_lora_rank": None, "rope_parameters": LATENT_YARN},
    "deepseek_v3": GROUPS | {"rope_parameters": LATENT_YARN},
    "kimi_k25": {},
    "glm4_moe_lite": {"rope_interleave": False},
    "gemma4": GEMMA | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gemma4_text": GEMMA | {"final_logit_softcapping": 5.0},
    "qwen3_5_moe": {},
    "qwen4_exp": {"output_gate_type": "sigmoid", "indexer_budget": 32, "indexer_n_heads": 8},
    "qwen4_exp_text": {"ple_layer_ids": []},
    "qwen3_next": {},
    "qwen3_vl_moe": {},
    "deepseek_v32": GROUPS | SPARSE | {"rope_parameters": LATENT_YARN},
    "glm_moe_dsa": SPARSE | {"indexer_types": ["full", "shared"] * 2},
    "deepseek_v4": {
        **SPARSE,
        "index_topk": 12,
        "num_key_value_heads": 1,
        "partial_rotary_factor": 0.5,
        "swiglu_limit": 1.0,
        "rope_parameters": {k: v for k, v in YARN.items() if k != "rope_theta"},
        "layer_types": ["sliding_attention", "compressed_sparse_attention"] * 2,
    },
    "glm5_next": SPARSE | {"index_kpool": 4, "swiglu_limit": 1.0},
    "nemotron_h": GROUPS
    | {"layers_block_type": ["linear_attention", "moe", "full_attention", "moe"]}
    | {"n_groups": 2, "moe_latent_size": 32},
    "flint": {},
    "mimo_v2_flash": {"head_dim": 48},
    "minimax_m3_vl": {
        "layer_types": ["full_attention", "indexed_attention"] * 2,
        "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
        "rope_parameters": ROPE | {"partial_rotary_factor": 0.5},
        "index_block_size": 8,
        "index_topk_blocks": 5,
    },
    "minimax_m3_vl_text": {},
    "kimi_linear": {},
    "granitemoehybrid": GRANITE | {"position_embedding_type": "rope"},
    "lfm2_moe": {"routed_scaling_factor": 1.5},
}
# Those that differ from a case above only by a vision tower, a shared expert or a name.
LOOK_ALIKES = {
    "granitemoe",
    "qwen3_5_moe_text",
    "kimi_k2",
    "qwen3_vl_moe_text",
    "glm5_next_text",
}


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def write(torch, folder, kind, dtype="float32", **settings):
    """Every weight, bias and buffer is random, and large enough to show in the logits."""
    import transformers

    torch.manual_seed(0)
    if part := transformers.CONFIG_MAPPING[kind].sub_configs.get("text_config"):
        text = getattr(part, "model_type", "") or "deepseek_v3"  # Kimi's class does not say
        settings = {"text_config": tiny_models.tiny_config(text, **settings)}
    config = tiny_models.tiny_config(kind, **settings)
    auto = transformers.AutoModelForImageTextToText if part else transformers.AutoModelForCausalLM
    model = auto.from_config(config)
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), 6).argsort()[:, : tensor.shape[1]])
        elif not (tensor.is_floating_point() and tensor.ndim):
            continue
        elif name.endswith("A_log"):
            tensor.normal_(-2)  # a long memory
        elif "embed" in name and "norm" not in name:
            tensor.normal_(std=0.5)
        else:
            tensor.add_(torch.randn_like(tensor), alpha=min(0.25, tensor.shape[-1] ** -0.5))
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    return folder


def assert_matches(torch, folder, reference=None):
    with torch.no_grad():
        expected = (
            plain(reference or folder)(torch.tensor([IDS]), use_cache=False).logits[0].numpy()
        )
    with expertstream.load(folder, threads=1, context=128) as model:
        found = model.sequence().feed(IDS, all_logits=True)
    errors = relative_errors(found, expected)
    print(f"median relative error {np.median(errors):.2g}, largest {errors.max():.2g}")
    assert max(np.median(stretch) for stretch in np.array_split(errors, 4)) <= 0.005
    return found


def test_every_model_type_has_a_case():
    assert {case.split()[0] for case in CASES} | LOOK_ALIKES == set(model_types())


@pytest.mark.parametrize("case", CASES)
def test_logits(torch, tmp_path, case):
    assert_matches(torch, write(torch, tmp_path, case.split()[0], "bfloat16", **CASES[case]))


@pytest.mark.parametrize("kind", ["deepseek_v3", "qwen3_5_moe_text"])
def test_block_scaled_fp8(torch, tmp_path, kind):
    """Dense weights too, as in published checkpoints, and with blocks that hang over the edges."""
    pattern = re.compile(r"(_proj|_mqa|proj_qkv|proj_z)\.weight$")

    def quantise(tensors):
        torch.manual_seed(1)
        for name in list(filter(pattern.search, tensors)):
            grid = [-(-size // 32) for size in tensors[name].shape]
            tensors[name] = (tensors[name] * 500).clamp(-448, 448).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = (torch.rand(grid) + 0.5) / 500

    def dequantise(tensors):
        quantise(tensors)
        for name in list(filter(pattern.search, tensors)):
            rows, columns = tensors[name].shape
            scales = tensors.pop(f"{name}_scale_inv").kron(torch.ones(32, 32))
            tensors[name] = tensors[name].float() * scales[:rows, :columns]

    fp8 = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    folder = rewrite(write(torch, tmp_path / "a", kind), quantise, quantization_config=fp8)
    grouped = assert_matches(torch, folder, rewrite(write(torch, tmp_path / "b", kind), dequantise))
    with expertstream.load(folder, threads=1, context=128, slots=14) as streamed:
        assert np.array_equal(streamed.sequence().feed(IDS, all_logits=True), grouped)
    with pytest.raises(CheckpointError, match="no quantization_config"):
        expertstream.load(rewrite(folder, len, quantization_config=None))


def test_experts_stored_transposed_as_qwen3_vl_was_published(torch, tmp_path):
    def transpose(tensors):
        tensors |= {name: x.mT for name, x in tensors.items() if ".experts." in name}

    folder, reference = (write(torch, tmp_path / name, "qwen3_vl_moe") for name in "ab")
    assert_matches(torch, rewrite(folder, transpose), reference)


def test_mxfp4(torch, tmp_path):
    def pack(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, columns, rows = tensors.pop(name).shape
            grid = experts, rows, columns // 32
            tensors[f"{name}_blocks"] = torch.randint(0, 256, (*grid, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(120, 124, grid, dtype=torch.uint8)

    folder = write(torch, tmp_path, "gpt_oss", intermediate_size=96)
    assert_matches(torch, rewrite(folder, pack, quantization_config={"quant_method": "mxfp4"}))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"clip_qkv": 8}, "clip_qkv"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
    ],
)
def test_what_would_change_the_result_is_refused_by_its_own_name(torch, tmp_path, settings, named):
    with pytest.raises(UnsupportedError, match=named):
        expertstream.load(rewrite(write(torch, tmp_path, "olmoe"), len, **settings))
