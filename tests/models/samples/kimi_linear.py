from tests.models.samples import Sample
from tests.models.samples.deepseek32 import LATENT, latent_attention

HEAD = 40
DELTA = {"kda.head_dim": HEAD, "ssm.conv_kernel": 4}


def delta_attention(model, n, full_gate=False):
    name, inner = f"blk.{n}.ssm", model.heads * HEAD
    model.attention(n, HEAD, model.heads)
    for x in "qkv":
        model.matrix(f"{name}_conv1d_{x}", 1, inner, 1, 4)
    for x in "f" if full_gate else "fg":
        model.matrix(f"{name}_{x}_a", HEAD, model.width)
        model.matrix(f"{name}_{x}_b", inner, HEAD)
    if full_gate:
        model.matrix(f"{name}_g", inner, model.width)
    model.matrix(f"{name}_beta", model.heads, model.width)
    model.decay(f"{name}_a", model.heads)
    model.normal(f"{name}_dt.bias", inner)
    model.norm(f"{name}_norm", HEAD)
    if "kda.gate_lower_bound" in model.settings:  # for a long memory with that kind of gate
        model.tensors[f"{name}_a"] -= 1
        model.tensors[f"{name}_dt.bias"] -= 3


def kimi_linear():
    settings = {"attention.head_count_kv": [0, 1], "attention.q_lora_rank": None}
    model = Sample("kimi-linear", LATENT | DELTA | settings, layers=2)
    delta_attention(model, 0)
    model.tensors["blk.0.ssm_a"] = model.tensors["blk.0.ssm_a"].reshape(1, 1, -1, 1)
    latent_attention(model, 1)
    for n in model.layers:
        model.dense_then_routed(n)
    return model


SAMPLES = [kimi_linear]
