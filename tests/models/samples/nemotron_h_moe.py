from tests.models.samples import Sample
from tests.models.samples.granitehybrid import mamba, mamba_settings

NARROW = 32


def nemotron_h_moe():
    """Its experts work in a narrower space, and its Mamba heads do not fill their vectors."""
    settings = {
        "feed_forward_length": [0, Sample.hidden, 0, Sample.hidden],
        "attention.head_count_kv": [0, 0, 2, 0],
        "attention.layer_norm_rms_epsilon": None,
        "attention.layer_norm_epsilon": 1e-5,
        "expert_shared_feed_forward_length": 40,
        "expert_shared_count": 1,
        "expert_weights_norm": True,
        "expert_weights_scale": 2.5,
        "moe_latent_size": NARROW,
    }
    model = Sample("nemotron_h_moe", mamba_settings(160) | settings, layers=4)
    mamba(model, 0)
    model.attention(2)
    for n in (1, 3):
        name = f"blk.{n}.ffn"
        model.norm(f"blk.{n}.attn_norm")
        model.matrix(f"{name}_gate_inp", model.experts, model.width)
        model.normal(f"blk.{n}.exp_probs_b.bias", model.experts, spread=0.2)
        model.matrix(f"{name}_latent_down", NARROW, model.width)
        model.matrix(f"{name}_latent_up", model.width, NARROW, gain=0.5)
        model.matrix(f"{name}_up_exps", model.experts, model.hidden, NARROW)
        model.matrix(f"{name}_down_exps", model.experts, NARROW, model.hidden)
        model.matrix(f"{name}_up_shexp", 40, model.width)
        model.matrix(f"{name}_down_shexp", model.width, 40, gain=0.5)
    return model


SAMPLES = [nemotron_h_moe]
