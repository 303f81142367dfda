from tests.models.samples import Sample, qwen35moe


def qwen3next():
    """The second delta net has one input matrix, as the first converter wrote them."""
    settings = qwen35moe.settings(32) | {"rope.dimension_sections": None, "feed_forward_length": 80}
    model = Sample("qwen3next", settings)
    for n in model.layers:
        (qwen35moe.gated_attention if n == 1 else qwen35moe.delta_net)(model, n)
        model.norm(f"blk.{n}.attn_norm")
        model.norm(f"blk.{n}.post_attention_norm")
        qwen35moe.experts(model, n)

    def join(n, name, *parts):
        rows = sum(len(model.tensors.pop(f"blk.{n}.{part}.weight")) for part in parts)
        model.matrix(f"blk.{n}.{name}", rows, model.width)

    join(0, "ssm_ba", "ssm_beta", "ssm_alpha")
    join(2, "ssm_ba", "ssm_beta", "ssm_alpha")
    join(2, "ssm_in", "attn_qkv", "attn_gate")
    return model


SAMPLES = [qwen3next]
