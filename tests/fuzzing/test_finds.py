"""Each fuzz target takes its sound inputs, and survives every input that once broke it."""

import contextlib
from pathlib import Path

import pytest

from expertstream.errors import ExpertStreamError
from tests.fuzzing import text_targets  # noqa: F401
from tests.fuzzing.targets import TARGETS

FINDS = Path(__file__).with_name("finds")


@pytest.mark.parametrize("name", TARGETS)
def test_sound_inputs_pass(name, tmp_path):
    seeds, check = TARGETS[name](tmp_path)
    for seed in seeds:
        check(seed)


@pytest.mark.parametrize(
    "find", sorted(FINDS.glob("*/*")), ids=lambda p: f"{p.parent.name}/{p.name}"
)
def test_a_find_is_read_or_refused(find, tmp_path):
    _, check = TARGETS[find.parent.name](tmp_path)
    with contextlib.suppress(ExpertStreamError):
        check(find.read_bytes())
