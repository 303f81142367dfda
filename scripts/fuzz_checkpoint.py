"""Fuzz the GGUF, safetensors, config.json and shard index readers. Needs `pip install atheris`.

    python scripts/fuzz_checkpoint.py -max_total_time=60

Any input must either raise ExpertStreamError or give towers that lie inside their files.
Other arguments go to libFuzzer, which saves a failing input in the current folder.
"""

import json
import sys
import tempfile
from pathlib import Path

import atheris
import gguf
import numpy as np
from safetensors.numpy import save

with atheris.instrument_imports(include=["expertstream"]):
    from expertstream.checkpoint import find_towers, open_checkpoint, open_headers
    from expertstream.errors import ExpertStreamError

ROLES = ("gate", "up", "down")
SHARD, CONFIG, INDEX = "shard.safetensors", "config.json", "model.safetensors.index.json"
TARGETS = ("model.gguf", SHARD, CONFIG, INDEX)  # an input's first byte chooses which it replaces


def sound_files(scratch: Path) -> dict[str, bytes]:
    tower = np.ones((2, 2, 2), np.float16)
    writer = gguf.GGUFWriter(scratch / "seed.gguf", "test")
    writer.add_block_count(1)
    writer.add_expert_count(2)
    writer.add_token_list(["a", "bc"])
    writer.add_token_scores([0.5, 1.5])
    for role in ROLES:
        writer.add_tensor(f"blk.0.ffn_{role}_exps.weight", tower)
        writer.add_tensor(f"blk.0.ffn_{role}_exps.bias", tower[0])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    tensors = {
        f"model.layers.0.mlp.experts.{expert}.{role}_proj.weight": tower[expert]
        for role in ROLES
        for expert in range(2)
    }
    config = {"model_type": "test", "num_experts": 2, "hidden_size": 2, "num_hidden_layers": 1}
    return {
        "model.gguf": (scratch / "seed.gguf").read_bytes(),
        SHARD: save(tensors),
        CONFIG: json.dumps(config).encode(),
        INDEX: json.dumps({"weight_map": dict.fromkeys(tensors, SHARD)}).encode(),
    }


def check(path: Path) -> None:
    for opener in (open_checkpoint, open_headers):
        try:
            with opener(path) as checkpoint:
                dict(checkpoint.metadata)
                assert checkpoint.identity
                layers = find_towers(checkpoint)
        except ExpertStreamError:
            continue
        if not checkpoint.problems:
            for tower in (tower for layer in layers.values() for tower in layer.towers):
                assert all(0 < at <= file.size - tower.slice_bytes for file, at in tower.places)


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="fuzz-checkpoint-") as name:
        folder, corpus = Path(name), Path(name, "corpus")
        corpus.mkdir()
        sound = sound_files(folder)
        for number, target in enumerate(TARGETS):
            (folder / target).write_bytes(sound[target])
            (corpus / target).write_bytes(bytes([number]) + sound[target])

        def one_input(data: bytes) -> None:
            target = TARGETS[data[0] % len(TARGETS)] if data else TARGETS[0]
            (folder / target).write_bytes(data[1:])
            check(folder / (target if target == TARGETS[0] else INDEX))
            (folder / target).write_bytes(sound[target])

        bounds = ["-timeout=5", "-rss_limit_mb=400"]
        atheris.Setup([sys.argv[0], str(corpus), *bounds, *sys.argv[1:]], one_input)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
