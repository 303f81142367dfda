import contextlib
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from expertstream.errors import InputError
from expertstream.routing.analysis import describe, doubts
from expertstream.routing.reading import parse_trace, read_trace
from expertstream.routing.simulation import in_experts, sweep
from expertstream.routing.trace import TraceError
from tests.routing.samples import csv_text, jsonl_text, routing, trace_of, write_own

ROUTED = routing(6, layers=2)
CSV, JSONL = csv_text(ROUTED, prompt=3), jsonl_text(ROUTED)
FIELDS = ["request", "prompt", "layer", "position", "tokens", "k"]


def assert_same(trace, expected):
    assert trace.batches[FIELDS].tolist() == expected.batches[FIELDS].tolist()
    assert (trace.counts() == expected.counts()).all()
    assert np.array_equal(trace.distinct(), expected.distinct())


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    return write_own(tmp_path_factory.mktemp("trace") / "own", ROUTED, prompt=3).read_bytes()


@pytest.mark.parametrize("experts", [16, 256, 257])
def test_our_format_reads_back(tmp_path, experts):
    routed = routing(40, experts=experts, skew=0)
    trace = read_trace(write_own(tmp_path / "t", routed, experts, prompt=5))
    assert_same(trace, trace_of(routed, experts=experts, prompt=5))
    assert (trace.run.layout.slots, trace.run.counters.hits) == (30, 1)
    assert (trace.tokens("prompt"), trace.tokens("decode")) == (5, 35)


def test_a_trace_cut_at_any_byte_reads_up_to_its_last_whole_record(own):
    whole, lengths = parse_trace(own, "t"), []
    for end in range(len(own)):
        try:
            trace = parse_trace(own[:end], "t")
        except TraceError:
            assert not lengths
            continue
        lengths.append(len(trace.batches))
        assert trace.ids.tolist() == whole.ids[: len(trace.ids)].tolist()
    assert lengths == sorted(lengths) and set(lengths) == set(range(1, 9))
    assert_same(parse_trace(own + bytes(99), "t"), whole)


def test_a_later_version_is_refused(own):
    with pytest.raises(TraceError, match="version 3"):
        parse_trace(own[:8] + b"\3" + own[9:], "t")


def test_recording_replaces_only_a_trace(tmp_path):
    write_own(write_own(tmp_path / "t", ROUTED), ROUTED)
    (tmp_path / "t").write_text("my prompts")
    with pytest.raises(InputError, match="not a trace"):
        write_own(tmp_path / "t", ROUTED)
    assert (tmp_path / "t").read_text() == "my prompts"


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_warns_once_and_raises_nothing(capsys):
    write_own(Path("/dev/full"), ROUTED)
    assert capsys.readouterr().err.count("ends here") == 1


def reordered(text):
    lines = text.splitlines()
    return "\n".join(lines[:5] + sorted(lines[5:], key=lambda line: line.split(",")[5])) + "\n"


@pytest.mark.parametrize(
    "data",
    [
        CSV.encode(),
        CSV.replace("\n", "\r\n").encode("utf-8-sig"),
        CSV.replace(",", "\t").encode("utf-16"),
        CSV.replace(",", ";").replace("0.5", "0,5").replace("\n", ";;\n\n").encode(),
        ("Routing, März\n" + CSV.replace(",", " , ").replace("expert ,", "Expert ,")).encode(
            "cp1252"
        ),
        "\n".join('"' + line.replace(",", '","') + '"' for line in CSV.splitlines()).encode(),
        reordered(CSV).encode(),
        (CSV + "0,1,6,0,0,3,0.5\n0,1,6,0,1,1").encode(),
    ],
)
def test_csv_as_people_save_it(data):
    trace = parse_trace(data, "t")
    assert_same(trace, trace_of(ROUTED, prompt=3))
    assert (trace.model, trace.slice_bytes) == ("toy.gguf", ((350,), (350,)))


@pytest.mark.parametrize(
    "text",
    [
        JSONL,
        "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
        json.dumps([json.loads(line) for line in JSONL.splitlines()], indent=2),
        JSONL.replace('"layers": [', '"layers": [[], '),
        JSONL + '{"tok": 7, "layers": [[1, ',
    ],
)
def test_json_lines_as_people_save_them(text):
    assert_same(parse_trace(text.encode(), "t", 16), trace_of(ROUTED))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a trace"),
        ("GGUF", "is a model"),
        (CSV + "0,1,7,0,0,x,1\n", "line 30: expert must be a whole number"),
        (CSV + CSV.splitlines()[-1], "line 30 repeats expert"),
        (CSV.replace(CSV.splitlines()[7] + "\n", ""), "rows were lost"),
        (CSV.replace("n_expert=16", "n_expert=2"), "--experts must be at least"),
        (CSV.replace("n_expert=16", "n_expert=99999999"), "beyond the limits"),
        ('{"layers": [[1, -2]]}', "line 1: an expert id"),
        ('{"layers": [[1]]}\n{"layers":\n\n}\n', "line 2 is not JSON"),
    ],
)
def test_bad_files_are_named_with_the_cause(tmp_path, text, message):
    (tmp_path / "bad").write_text(text)
    with pytest.raises(TraceError, match=f"bad.*{message}"):
        read_trace(tmp_path / "bad")


edits = st.tuples(
    st.integers(0, 999),
    st.integers(0, 3),
    st.binary(max_size=3) | st.text('0123456789,"[]{}-.e\n', max_size=3).map(str.encode),
)


@settings(max_examples=300, deadline=None)
@given(which=st.integers(0, 2), changes=st.lists(edits, min_size=1, max_size=3))
def test_a_damaged_trace_is_refused_or_usable(own, which, changes):
    data = bytearray([own, CSV.encode(), JSONL.encode()][which])
    for at, length, new in changes:
        data[at % len(data) : at % len(data) + length] = new
    with contextlib.suppress(TraceError):
        trace = parse_trace(bytes(data), "t")
        assert 0 <= describe(trace)[0].entropy <= 1 + 1e-9
        doubts(trace, "all")
        lru, belady = sweep(trace, [in_experts(trace, 5)], ["lru", "belady"])
        assert lru.hits + lru.misses == belady.hits + belady.misses == len(trace.distinct()[0])
