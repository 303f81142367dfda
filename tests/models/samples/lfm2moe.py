from tests.models.samples import Sample


def lfm2moe():
    settings = {
        "leading_dense_block_count": 1,
        "expert_gating_func": 2,
        "attention.head_count_kv": [0, 2],
        "shortconv.l_cache": 3,
    }
    model = Sample("lfm2moe", settings, layers=2, tied=True)
    model.tensors["token_embd_norm.weight"] = model.tensors.pop("output_norm.weight")
    model.norm("blk.0.attn_norm")
    model.matrix("blk.0.shortconv.in_proj", 3 * model.width, model.width)
    model.matrix("blk.0.shortconv.conv", model.width, 3)
    model.matrix("blk.0.shortconv.out_proj", model.width, model.width)
    model.attention(1)
    model.head_norms(1)
    for n in model.layers:
        model.dense_then_routed(n, shared=False)
    return model


SAMPLES = [lfm2moe]
