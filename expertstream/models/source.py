"""All that an architecture's `build` works from."""

from collections.abc import Mapping

from expertstream.checkpoint import Checkpoint, LayerTowers
from expertstream.errors import CheckpointError
from expertstream.models.cache import Cache
from expertstream.models.hyperparameters import Hyperparameters
from expertstream.models.weights import Weights

MOST_LAYERS = 1024


class Source:
    def __init__(
        self,
        checkpoint: Checkpoint,
        towers: Mapping[int, LayerTowers],
        config_keys: Mapping[str, str],
        tensor_names: Mapping[str, str],
    ) -> None:
        self.name, self.is_gguf = checkpoint.name, checkpoint.format == "gguf"
        self.towers = towers
        self.settings = settings = Hyperparameters(checkpoint, config_keys)
        self.weights = Weights(checkpoint, towers, tensor_names)
        self.cache = Cache()
        self.width = settings.count("embedding_length")
        self.epsilon = settings.number("attention.layer_norm_rms_epsilon")
        blocks = settings.count("block_count", most=MOST_LAYERS)
        # Multi-token-prediction layers come last, and are never loaded.
        self.layers = range(blocks - settings.count("nextn_predict_layers", 0, 0, blocks - 1))
        experts = settings.count("expert_count")
        self.top_k = settings.count("expert_used_count", most=experts)
        for number, layer in towers.items():
            if number not in self.layers:
                raise settings.refuse("block_count", f"more than {number}, which has experts")
            if layer.experts != experts:
                raise settings.refuse("expert_count", f"{layer.experts}, as in layer {number}")

    def towers_of(self, layer: int) -> LayerTowers:
        if layer not in self.towers:
            raise CheckpointError(f"{self.name} lacks the routed experts of layer {layer}.")
        if self.towers[layer].width != self.width:
            expected = f"{self.towers[layer].width}, as the experts of layer {layer} are wide"
            raise self.settings.refuse("embedding_length", expected)
        return self.towers[layer]
