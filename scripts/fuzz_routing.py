"""Fuzz the trace and profile readers. Needs `pip install atheris`.

    python scripts/fuzz_routing.py -max_total_time=60

Any input must either raise ExpertStreamError or give a trace that can be described and replayed.
Other arguments go to libFuzzer, which saves a failing input in the current folder.
"""

import contextlib
import io
import sys
import tempfile
from pathlib import Path

import atheris
import numpy as np

# Numba cannot compile instrumented bytecode, so all that holds kernels is imported first.
import expertstream.store.policies.lru
import expertstream.store.policies.nextuse  # noqa: F401
from expertstream.errors import ExpertStreamError
from expertstream.routing.analysis import describe, doubts
from expertstream.routing.replay import Replayer
from expertstream.routing.simulation import in_experts, sweep

sys.path.insert(0, str(Path(__file__).parents[1]))
with atheris.instrument_imports(include=["expertstream"]):
    from expertstream.routing.profile import Profile, parse_profile, write_profile
    from expertstream.routing.reading import parse_trace
    from tests.routing import samples


def check(data: bytes) -> None:
    with contextlib.suppress(ExpertStreamError):
        assert parse_profile(data, Path("fuzzed")).rates.ndim == 2
    with contextlib.suppress(ExpertStreamError), contextlib.redirect_stderr(io.StringIO()):
        trace = parse_trace(data, "fuzzed")
        describe(trace)
        doubts(trace, "all")
        (result,) = sweep(trace, [in_experts(trace, 5)], ["nextuse"])
        assert result.hits + result.misses == len(trace.distinct()[0])
        if trace.run.layout and trace.run.policy.name in ("lru", "nextuse"):
            Replayer(trace).as_recorded()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        corpus, routed = Path(folder), samples.routing(4, layers=2)
        check(samples.write_own(corpus / "own", routed, prompt=2).read_bytes())  # compiles
        (corpus / "csv").write_text(samples.csv_text(routed, prompt=2))
        (corpus / "jsonl").write_text(samples.jsonl_text(routed))
        write_profile(corpus / "profile", Profile("toy", "abc", 9.0, np.full((2, 2), 0.5)))
        atheris.Setup([sys.argv[0], folder, *sys.argv[1:]], check)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
