"""Flint."""

from expertstream.models.from_transformers._shared import biased_routing, leading_dense_layers, rope
from expertstream.models.from_transformers._translation import Translation

MODEL_TYPES = ("flint",)


def translate(t: Translation) -> None:
    rope(t)
    biased_routing(t)
    leading_dense_layers(t)
    t.copy({"attention.sliding_window": "sliding_window"})
    t.name_tensors({"self_attn.softmax_offset": "attn_sinks.weight"})
    t.settings["expert_shared_count"] = int(any(t.layers_with("ffn_up_shexp")))
    usual = [n > 1 and n % 4 != 1 and n != t.layers[-1] for n in t.layers]
    near = t.layers_of("layer_types", ["sliding_attention"]) or usual
    t.settings["attention.sliding_window_pattern"] = t.settings["attention.rope_pattern"] = near
