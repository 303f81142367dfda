from tests.models.samples import SIGMOID_ROUTING, Sample

HEAD = 32


def minimax_m3():
    """Gate and up are large enough to be clamped."""
    settings = {
        "attention.key_length": HEAD,
        "attention.value_length": HEAD,
        "rope.dimension_count": 16,
        "attention.indexer.head_count": Sample.kv_heads,
        "attention.indexer.key_length": HEAD,
        "attention.indexer.block_size": 16,
        "attention.indexer.top_k": 5,
        "attention.indexer.local_blocks": 2,
    }
    model = Sample("minimax-m3", SIGMOID_ROUTING | settings, layers=2)
    model.needs_flash_attention = True
    for n in model.layers:
        model.attention(n, HEAD)
        model.head_norms(n, HEAD)
        model.dense_then_routed(n, gain=4)
    model.matrix("blk.1.indexer.q_proj", model.kv_heads * HEAD, model.width)
    model.matrix("blk.1.indexer.k_proj", HEAD, model.width)
    model.norm("blk.1.indexer.q_norm", HEAD)
    model.norm("blk.1.indexer.k_norm", HEAD)
    return model


SAMPLES = [minimax_m3]
