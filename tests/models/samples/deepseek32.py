from tests.models.samples import SIGMOID_ROUTING, Sample
from tests.models.samples.deepseek2 import RANK, SPLIT, TURNED, UNTURNED, VALUE, YARN

Q_RANK, INDEX_HEADS, INDEX_SIZE = 32, 16, 64
LATENT = {
    **SPLIT,
    **SIGMOID_ROUTING,
    "attention.kv_lora_rank": RANK,
    "attention.q_lora_rank": Q_RANK,
    "rope.dimension_count": TURNED,
}
INDEXER = {
    "attention.indexer.head_count": INDEX_HEADS,
    "attention.indexer.key_length": INDEX_SIZE,
    "attention.indexer.top_k": 72,  # more than a page, and sparse for most of the tokens
}


def latent_attention(model, n):
    name, turned = f"blk.{n}.attn", model.settings["rope.dimension_count"]
    model.norm(f"{name}_norm")
    if model.settings.get("attention.q_lora_rank"):
        model.matrix(f"{name}_q_a", Q_RANK, model.width)
        model.norm(f"{name}_q_a_norm", Q_RANK)
        model.matrix(f"{name}_q_b", model.heads * (UNTURNED + turned), Q_RANK)
    else:
        model.matrix(f"{name}_q", model.heads * (UNTURNED + turned), model.width)
    model.matrix(f"{name}_kv_a_mqa", RANK + turned, model.width, gain=1.5)
    model.norm(f"{name}_kv_a_norm", RANK)
    model.matrix(f"{name}_k_b", model.heads, RANK, UNTURNED)
    model.matrix(f"{name}_v_b", model.heads, VALUE, RANK)
    model.matrix(f"{name}_output", model.width, model.heads * VALUE, gain=1.5)


def index_queries(model, n):
    model.matrix(f"blk.{n}.indexer.attn_q_b", INDEX_HEADS * INDEX_SIZE, Q_RANK)
    model.matrix(f"blk.{n}.indexer.proj", INDEX_HEADS, model.width)


def indexer(model, n):
    index_queries(model, n)
    model.matrix(f"blk.{n}.indexer.attn_k", INDEX_SIZE, model.width)
    model.norm(f"blk.{n}.indexer.k_norm", INDEX_SIZE)
    model.normal(f"blk.{n}.indexer.k_norm.bias", INDEX_SIZE, spread=0.5)


def deepseek32():
    groups = {"expert_group_count": 4, "expert_group_used_count": 2}
    settings = LATENT | INDEXER | YARN | groups | {"rope.scaling.yarn_log_multiplier": 0.1}
    model = Sample("deepseek32", settings, layers=2)
    for n in model.layers:
        latent_attention(model, n)
        indexer(model, n)
        model.dense_then_routed(n)
    return model


SAMPLES = [deepseek32]
