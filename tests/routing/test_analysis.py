import numpy as np
import pytest

from expertstream.routing.analysis import describe, doubts, share_of_batches_over
from tests.routing.samples import routing, trace_of


def test_even_routing():
    figures, _ = describe(trace_of([[[t % 16]] for t in range(32)]))
    assert (figures.entropy, figures.gini, figures.top10_share) == pytest.approx((1, 0, 0.1))
    assert (figures.live_experts, figures.reuse) == (16, 0)


def test_figures_worked_out_on_paper():
    # Of ten experts, layer 0 uses three, in shares of 1/2, 1/4 and 1/4; layer 1 uses two.
    trace = trace_of([[[0, e], [4, 5]] for e in (1, 1, 2, 2)], experts=10)
    overall, layers = describe(trace)
    assert layers[0].entropy == pytest.approx(1.5 * np.log(2) / np.log(10))
    assert (layers[0].gini, layers[1].gini) == pytest.approx((0.75, 0.8))
    assert (layers[0].reuse, layers[1].reuse) == pytest.approx((5 / 6, 1))
    assert (overall.top10_share, overall.live_experts) == pytest.approx((0.5, 2.5))


def test_reuse_stops_at_a_requests_end_and_a_prompt_has_one_union():
    trace = trace_of([[[0]], [[1]], [[2]]], [[[2]], [[3]], [[3]]], prompt=3)
    figures, _ = describe(trace)
    assert (figures.reuse, figures.union_mean, figures.union_max) == (0.25, 2.5, 3)
    assert share_of_batches_over(trace, 2) == 0.5


def test_doubts():
    first, second = routing(60, seed=1), routing(60, seed=2)
    assert doubts(trace_of(first, second), "all") == []
    assert "too short" in doubts(trace_of(first), "all")[0]
    second[:30] = first[:30]
    trace = trace_of(first, second, prompt=30)
    assert "25% of the tokens" in doubts(trace, "all")[-1]
    assert not any("opening" in doubt for doubt in doubts(trace, "decode"))
