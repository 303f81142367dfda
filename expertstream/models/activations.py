"""The activation of the routed experts, in a model that no file of ours describes."""

from expertstream.checkpoint import Checkpoint
from expertstream.checkpoint.hyperparameters import Hyperparameters
from expertstream.kernels.activation import ACTIVATIONS, Activation
from expertstream.notices import warn

# GGUF leaves these to the architecture's name.
_BY_ARCHITECTURE = {"grok": "geglu", "nemotron_h_moe": "relu2", "smallthinker": "reglu"}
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
    stated = str(Hyperparameters(checkpoint).get("hidden_activation") or "silu")
    if stated not in _BY_SETTING:
        warn(
            f"{checkpoint.name} names the activation {stated[:40]!r}, which is unknown; using "
            f"swiglu. open_experts(activation=...) takes {', '.join(ACTIVATIONS)}"
        )
    return ACTIVATIONS[_BY_SETTING.get(stated, "swiglu")]
