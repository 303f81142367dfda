"""`bench` at several budgets, and a plot of speed against memory."""

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from expertstream.errors import ExpertStreamError
from expertstream.notices import notice
from expertstream.routing.plots import figure
from expertstream.settings import format_size


def sweep(source: str, budgets: Sequence[int], flags: Mapping[str, object]) -> list[dict[str, Any]]:
    """Each budget gets a process of its own, since a process's peak memory never comes down."""
    given = [f"--{name.replace('_', '-')}={v}" for name, v in flags.items() if v is not None]
    results = []
    for budget in budgets:
        notice(f"measuring in {format_size(budget)}")
        command = [sys.executable, "-m", "expertstream", "bench", "--json", *given]
        done = subprocess.run(
            [*command, f"--memory={budget}", "--", source], capture_output=True, text=True
        )
        if done.returncode:
            last = done.stderr.strip().rpartition("\n")[2].removeprefix("error: ")
            results.append({"budget_bytes": budget, "error": last or f"exit {done.returncode}"})
        else:
            results.append({"budget_bytes": budget, **json.loads(done.stdout)})
    if all("error" in result for result in results):
        raise ExpertStreamError(str(results[-1]["error"]))
    return results


def plot_sweep(path: Path, results: Sequence[Mapping[str, Any]]) -> None:
    runs = sorted((r for r in results if "error" not in r), key=lambda r: r["budget_bytes"])
    memory = [run["budget_bytes"] / 2**30 for run in runs]
    with figure(path, columns=2) as panels:
        fields = {"decode_tok_s": "Decode", "prefill_tok_s": "Prompt"}
        for panel, (field, title) in zip(panels, fields.items(), strict=True):
            panel.plot(memory, [run[field] for run in runs], marker="o")
            panel.set(title=title, xlabel="memory budget, GiB", ylabel="tokens per second")
            panel.set_xlim(left=0)
            panel.set_ylim(0, 1.1 * max(run[field] for run in runs))
            panel.grid(alpha=0.3)
