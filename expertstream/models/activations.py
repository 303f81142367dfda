"""The activation of the routed experts, in a model that no file of ours describes."""

from expertstream.checkpoint import Checkpoint
from expertstream.checkpoint.hyperparameters import Hyperparameters
from expertstream.errors import UnsupportedError
from expertstream.kernels.activation import ACTIVATIONS, Activation

# GGUF leaves it to the architecture's name. These are the choices of llama.cpp's `src/models`.
_PLAIN_SWIGLU = (
    "afmoe arctic bailingmoe bailingmoe2 bailingmoe3 beam clover_moe cohere2moe dbrx deepseek "
    "deepseek2 deepseek2-ocr deepseek32 deepseek4 deepseek41 dots1 dots3note ernie4_5-moe "
    "exaone-moe flint glm-dsa glm4moe glm5-next granite granite_swa granitehybrid granitemoe "
    "grovemoe hunyuan-moe hy_v3 hy_v4 jamba k2-horizon kimi-linear kolibri1 laguna lfm2moe "
    "llada-moe llama llama4 maion-coder maple mellum metis16 mimo2 minicpm minimax-01 minimax-m2 "
    "mistral-large4 mistral3 mistral4 muse-spark olmoe phimoe qwen2moe qwen35moe qwen3moe "
    "qwen3next qwen3vlmoe qwen4exp rnd1 step35 xing4_0 zaya1"
)
_BY_ARCHITECTURE = {
    **dict.fromkeys(_PLAIN_SWIGLU.split(), "swiglu"),
    "grok": "geglu",
    "minimax-m3": "swiglu_clamped",
    "nemotron_h_moe": "relu2",
    "smallthinker": "reglu",
}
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
    """From the architecture's name, or from the settings. A wrong guess would go unnoticed."""
    settings, kind = Hyperparameters(checkpoint), checkpoint.architecture or "unstated"
    stated, clamp = settings.get("hidden_activation"), settings.get("swiglu_clamp_exp")
    name = _BY_SETTING.get(str(stated)) if stated else _BY_ARCHITECTURE.get(kind)
    if name is None and stated:
        cause = f"names the activation {str(stated)[:40]!r}, which we do not know"
    elif name is None:
        cause = f"does not state its experts' activation, and we do not know that of {kind!r}"
    elif name == "swiglu" and (any(clamp) if isinstance(clamp, list) else clamp):
        cause = f"clamps its experts' activation, in a way that we do not know for {kind!r}"
    else:
        return ACTIVATIONS[name]
    raise UnsupportedError(
        f"{checkpoint.name} {cause}. Give open_experts the right one as activation=, "
        f"if it is among {', '.join(ACTIVATIONS)}."
    )
