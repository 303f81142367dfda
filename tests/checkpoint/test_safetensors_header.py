import json

import numpy as np
import pytest

from expertstream.checkpoint import limits, open_checkpoint
from expertstream.errors import CheckpointError
from tests.checkpoint.samples import as_bytes, random, tensor_bytes, write_safetensors

INDEX = "model.safetensors.index.json"


def test_tensors_are_what_the_safetensors_package_wrote(tmp_path):
    types = {"F64": "f8", "F32": "f4", "F16": "f2", "I64": "i8", "U8": "u1", "BOOL": "?"}
    tensors = {name: abs(random(3, 5) * 9).astype(code) for name, code in types.items()}
    tensors["empty"] = np.zeros((0, 4), np.float32)
    with open_checkpoint(write_safetensors(tmp_path, tensors, depth=2)) as checkpoint:
        assert tensor_bytes(checkpoint) == as_bytes(tensors)
        assert [checkpoint.tensor(name, (3, 5)).type for name in types] == list(types)
        assert checkpoint.metadata == {"model_type": "test", "depth": 2}
        assert (checkpoint.format, checkpoint.architecture) == ("safetensors", "test")


def entry(**changes):
    return {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | changes


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ({"t": 1}, "lacks a valid"),
        ({"t": entry(shape=[-2, -1])}, "lacks a valid"),
        ({"t": entry(shape=[2.0])}, "lacks a valid"),
        ({"t": entry(data_offsets=[-8, 0])}, "lacks a valid"),
        ({"t": entry(data_offsets=[8, 0])}, "wrong for F32"),
        ({"t": entry(shape=[3])}, "wrong for F32"),
        ({"t": entry(dtype="F128")}, "unknown type 'F128'"),
        ({"t": entry(), "u": entry(data_offsets=[4, 12])}, "overlap"),
        ({"t": entry(data_offsets=[60, 68])}, ": 4 bytes are missing"),
        ('{"t": ', "valid JSON"),
        pytest.param('{"t":' + "[" * 100_000, "valid JSON", id="deep"),
        pytest.param('{"t":[' + "[]," * limits.JSON_ITEMS, "number of JSON values", id="wide"),
    ],
)
def test_damage_is_named(tmp_path, header, cause):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    (tmp_path / "m.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + bytes(64))
    with pytest.raises(CheckpointError, match=cause):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows_reads_the_same(tmp_path, encoding):
    with open_checkpoint(write_safetensors(tmp_path, shards=2, note="é")) as checkpoint:
        identity = checkpoint.identity
    for path in tmp_path.glob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=2, ensure_ascii=False)
        path.write_text(text, encoding, newline="\r\n")
    with open_checkpoint(tmp_path) as checkpoint:
        assert (checkpoint.metadata["note"], checkpoint.identity) == ("é", identity)


@pytest.mark.parametrize(
    ("shard", "cause"),
    [
        ("../other/model.safetensors", "outside its folder"),
        ("a/../../model.safetensors", "outside its folder"),
        ("/models/model.safetensors", "outside its folder"),
        ("..\\model.safetensors", "outside its folder"),
        ("a\0b", "not a file name"),
        ("", "not a file name"),
        (7, "other than file names"),
        ("model-00001-of-00002.safetensors", "lacks the tensor t"),
    ],
)
def test_a_bad_index_is_named(tmp_path, shard, cause):
    write_safetensors(tmp_path, shards=2)
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"t": shard}}))
    with pytest.raises(CheckpointError, match=cause):
        open_checkpoint(tmp_path)
