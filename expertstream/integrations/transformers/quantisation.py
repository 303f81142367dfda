"""Telling transformers to expand the dense weights of the quantised checkpoints that we serve."""

from typing import Any

from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from expertstream.checkpoint import Checkpoint
from expertstream.checkpoint.quantisation import METHODS, Quantisation


def prepare_quantisation(checkpoint: Checkpoint, config: Any) -> Quantisation:
    """Refuses other methods."""
    served = [AUTO_QUANTIZER_MAPPING[method] for method in METHODS]
    methods = [name for name, quantizer in AUTO_QUANTIZER_MAPPING.items() if quantizer in served]
    quantisation = Quantisation(checkpoint, methods)
    quantisation.check()
    if quantisation.settings is not None:
        config.quantization_config = {**quantisation.settings, "dequantize": True}
    return quantisation
