"""The activation of the routed experts, in a model that no file of ours describes."""

from collections.abc import Mapping

from expertstream.checkpoint import Checkpoint
from expertstream.kernels.activation import ACTIVATIONS, Activation
from expertstream.notices import warn

# GGUF leaves these to the architecture's name.
_BY_ARCHITECTURE = {"grok": "geglu", "nemotron_h_moe": "relu2", "smallthinker": "reglu"}
_KEYS = ("mlp_hidden_act", "hidden_activation", "hidden_act")
_BY_SETTING = {
    **{name: name for name in ACTIVATIONS},
    "silu": "swiglu",
    "swish": "swiglu",
    "gelu": "geglu_erf",
    "gelu_new": "geglu",
    "gelu_pytorch_tanh": "geglu",
    "relu": "reglu",
}


def stated_activation(checkpoint: Checkpoint) -> Activation:
    """SwiGLU, unless the files say otherwise."""
    if checkpoint.architecture in _BY_ARCHITECTURE:
        return ACTIVATIONS[_BY_ARCHITECTURE[checkpoint.architecture]]
    settings = checkpoint.metadata
    if isinstance(settings.get("text_config"), Mapping):
        settings = settings["text_config"]
    prefix = f"{checkpoint.architecture}." if checkpoint.format == "gguf" else ""
    stated = str(next(filter(None, (settings.get(prefix + key) for key in _KEYS)), "silu"))
    if stated not in _BY_SETTING:
        warn(
            f"{checkpoint.name} names the activation {stated[:40]!r}, which is unknown; using "
            f"swiglu. open_experts(activation=...) takes {', '.join(ACTIVATIONS)}"
        )
    return ACTIVATIONS[_BY_SETTING.get(stated, "swiglu")]
