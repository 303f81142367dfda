import os
import sys

import numpy as np
import pytest

from expertstream.checkpoint import MemoryFile, tower_files, towers_from_arrays
from expertstream.errors import InputError
from tests.checkpoint.samples import HIDDEN, assert_towers_equal, projections

GATE, UP, DOWN = projections().values()
FUSED = np.concatenate([GATE, UP], axis=1)


def checked(gate, up, down):
    layers = towers_from_arrays({np.int64(5): (gate, up, down)})
    assert_towers_equal(layers[5], {"gate": gate, "up": up, "down": down}, up.dtype)
    return layers


def saved(path, array, mode="r"):
    np.save(path, array)
    return np.load(path, mmap_mode=mode)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("experts", [slice(None), slice(1, None, 2), slice(None, None, -1)])
def test_arrays_are_used_in_place(dtype, experts):
    fused, down = FUSED.astype(dtype)[experts], DOWN.astype(dtype)[experts]
    files = tower_files(checked(fused[:, :HIDDEN], fused[:, HIDDEN:], down))
    assert np.shares_memory(files[0].mapped(), fused)


@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize("experts", [slice(None), slice(1, None, 2), slice(None, None, -1)])
def test_sliced_memmaps_are_read_from_their_files(tmp_path, experts, mode):
    fused = saved(tmp_path / "fused é.npy", FUSED, mode)[experts]
    down = np.asarray(saved(tmp_path / "down.npy", DOWN, mode))[experts]
    files = tower_files(checked(fused[:, :HIDDEN], fused[:, HIDDEN:], down))
    assert [file.path.name for file in files] == ["fused é.npy", "down.npy"]


def test_copies_of_a_memmap_keep_their_own_values(tmp_path):
    gate, up = saved(tmp_path / "gate.npy", GATE, "c"), saved(tmp_path / "up.npy", UP).copy()
    gate += 1
    up += 1
    assert all(isinstance(file, MemoryFile) for file in tower_files(checked(gate, up, DOWN)))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says what is mapped")
def test_a_memmap_whose_file_was_replaced_keeps_its_own_values(tmp_path):
    gate = saved(tmp_path / "gate.npy", GATE)
    np.save(tmp_path / "new.npy", UP)
    os.replace(tmp_path / "new.npy", tmp_path / "gate.npy")
    assert isinstance(tower_files(checked(gate, UP, DOWN))[0], MemoryFile)


def test_bfloat16():
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    layers = checked(*(tower.astype(bfloat16) for tower in (GATE, UP, DOWN)))
    assert {tower.type for tower in layers[5].towers} == {"BF16"}


def test_the_gate_may_be_absent():
    assert towers_from_arrays({0: (None, UP, DOWN)})[0].gate is None


@pytest.mark.parametrize(
    ("towers", "cause"),
    [
        ({}, "at least one layer"),
        ([(GATE, UP, DOWN)], "given as"),
        ({"0": (GATE, UP, DOWN)}, "whole number"),
        ({0: (GATE, UP)}, "three arrays"),
        ({0: (GATE, None, DOWN)}, "has shape"),
        ({0: (GATE[:0], UP[:0], DOWN[:0])}, "has shape"),
        ({0: (GATE, UP, UP)}, "do not fit"),
        ({0: (GATE[1:], UP, DOWN)}, "do not fit"),
        ({0: (GATE.astype("f8"), UP, DOWN)}, "float64"),
        ({0: (GATE.astype(">f4"), UP, DOWN)}, ">f4"),
        ({0: (GATE, UP, UP.mT)}, "contiguous"),
        ({0: ([[1], [1, 2]], UP, DOWN)}, "not a NumPy array"),
    ],
)
def test_wrong_towers_are_named(towers, cause):
    with pytest.raises(InputError, match=cause):
        towers_from_arrays(towers)
