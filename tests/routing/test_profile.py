import contextlib
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from expertstream.routing.profile import (
    Profile,
    ProfileError,
    parse_profile,
    read_profile,
    write_profile,
)

PROFILE = Profile("toy.gguf", "abc", 100.0, np.array([[1, 0.75, 0.25], [0.5, 0.5, 1]]))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    write_profile(path := tmp_path_factory.mktemp("profile") / "toy.json", PROFILE)
    return path


def test_a_profile_reads_back_and_fits_only_its_model(saved):
    profile = read_profile(saved)
    assert (profile.rates == PROFILE.rates).all()
    profile.require_match(saved, "renamed.gguf", (2, 3), "abc")
    for shape, identity in [((2, 4), "abc"), ((2, 3), "xyz")]:
        with pytest.raises(ProfileError, match=r"toy.json belongs to .* toy.gguf .* other.gguf"):
            profile.require_match(saved, "other.gguf", shape, identity)


def test_new_evidence_is_weighed_against_the_old():
    profile = PROFILE.updated(np.array([[0, 100, 100], [0, 0, 0]]), np.array([100, 0]))
    assert profile.rates.tolist() == [[0.5, 0.875, 0.625], [0.5, 0.5, 1]]
    assert profile.tokens == 200


def test_a_failed_save_leaves_the_old_profile_and_no_litter(saved, monkeypatch):
    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", lambda _: os.stat(saved / "fails"))
    with pytest.raises(ProfileError, match="cannot write"):
        write_profile(saved, PROFILE.updated(np.ones((2, 3), int), np.array([3, 3])))
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]


def test_a_changed_figure_is_refused_by_name(saved):
    with pytest.raises(ProfileError, match=r"toy.json is damaged.*checksum"):
        parse_profile(saved.read_bytes().replace(b"0.75", b"0.76"), saved)


@given(at=st.integers(0, 260), length=st.integers(0, 300), new=st.binary(max_size=3))
def test_damage_is_refused_or_harmless(saved, at, length, new):
    data = saved.read_bytes()
    with contextlib.suppress(ProfileError):
        profile = parse_profile(data[:at] + new + data[at + length :], saved)
        assert (profile.rates == PROFILE.rates).all() and profile.identity == "abc"
