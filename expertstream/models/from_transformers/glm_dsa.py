"""GLM-5, whose checkpoints are laid out as DeepSeek-V3.2's."""

from expertstream.models.from_transformers.deepseek32 import translate

__all__ = ["MODEL_TYPES", "translate"]

MODEL_TYPES = ("glm_moe_dsa",)
