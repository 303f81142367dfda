import pytest
from hypothesis import given
from hypothesis import strategies as st

from expertstream.errors import SettingsError
from expertstream.store.layout import Pool, fit_layout, uniform_layout

MIXED = ((100, 100, 150), (100, 100, 100)) * 5  # 25 towers of one size, 5 of another


def test_pools_hold_the_same_share_of_their_slices():
    layout = fit_layout(16, MIXED, (25 * 100 + 5 * 150) * 8, 2)
    assert layout.pools == (Pool(100, 25 * 8), Pool(150, 5 * 8))
    assert (layout.parts, layout.slots, layout.slot_bytes) == (3, 240, 150)
    assert layout.resident_bytes == 26_000


@given(st.integers(0, 80_000))
def test_a_layout_fits_its_budget_and_wastes_little(budget):
    small, large = fit_layout(16, MIXED, budget, 4, overhead=lambda size: size + 10).pools
    used = small.slots * 110 + large.slots * 160
    assert used <= budget
    assert small.slots <= 400 and large.slots <= 80
    assert budget - used < 270 or (small.slots, large.slots) == (400, 80)
    if budget >= 12 * 110 + 4 * 160:
        assert small.slots >= 12 and large.slots >= 4


def test_a_slice_larger_than_the_slots_is_refused_with_the_size_needed():
    with pytest.raises(SettingsError, match=r"VT_MOE_EXPERT_STREAM_SLOT_BYTES.*150"):
        uniform_layout(16, MIXED, 64, 149)
