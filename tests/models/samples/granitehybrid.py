from tests.models.samples import Sample

HEADS, GROUPS, KEYS = 4, 2, 16


def mamba_settings(inner):
    return {
        "ssm.conv_kernel": 4,
        "ssm.inner_size": inner,
        "ssm.state_size": KEYS,
        "ssm.time_step_rank": HEADS,
        "ssm.group_count": GROUPS,
    }


def mamba(model, n):
    name, inner = f"blk.{n}.ssm", model.settings["ssm.inner_size"]
    channels = inner + 2 * GROUPS * KEYS
    model.norm(f"blk.{n}.attn_norm")
    model.matrix(f"{name}_in", inner + channels + HEADS, model.width)
    model.matrix(f"{name}_conv1d", channels, 4, bias=True)
    model.normal(f"{name}_dt.bias", HEADS)
    model.decay(f"{name}_a", HEADS, 1)
    model.normal(f"{name}_d", HEADS, 1, spread=3)
    model.normal(f"{name}_norm.weight", GROUPS, inner // GROUPS, mean=1, spread=0.25)
    model.matrix(f"{name}_out", model.width, inner)


def granitehybrid():
    """With no positions, as the published models have it."""
    settings = {
        "feed_forward_length": Sample.hidden,
        "expert_shared_feed_forward_length": 40,
        "attention.head_count_kv": [0, 2],
        "rope.scaling.finetuned": False,
        "attention.scale": 0.4,
        "embedding_scale": 3.0,
        "residual_scale": 0.7,
        "logit_scale": 2.0,
    }
    model = Sample("granitehybrid", mamba_settings(128) | settings, layers=2, tied=True)
    mamba(model, 0)
    model.attention(1)
    for n in model.layers:
        model.norm(f"blk.{n}.ffn_norm")
        model.routed(n)
        model.dense(n, "_shexp", 40)
    return model


SAMPLES = [granitehybrid]
