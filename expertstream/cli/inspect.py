"""`expertstream inspect`: what a model's files hold, and whether we can run them."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING

from expertstream.cli.options import JsonFlag, ModelArgument
from expertstream.cli.output import write_json, write_line, write_table
from expertstream.settings import format_size

if TYPE_CHECKING:
    from expertstream.inspection import Inspection


def inspect(model: ModelArgument, as_json: JsonFlag = False) -> None:
    """Show a model's contents, and whether it can run. Nothing is downloaded but headers."""
    from expertstream import inspection

    found = inspection.inspect(model)
    if as_json:
        write_json(asdict(found))
        return
    write_table(None, _summary(found))
    write_line()
    rows = [(r.role, r.type, str(r.tensors), format_size(r.bytes)) for r in found.types]
    write_table(("role", "type", "tensors", "size"), rows, right=(2, 3))
    write_line()
    if found.runnable:
        write_line("This model can run.")
    else:
        but = ", but open_experts() can serve its experts" if found.experts_usable else ""
        write_line(f"This model cannot run natively{but}.")
        if found.format == "safetensors" and found.whole:
            write_line("run, chat and serve will try it through transformers.")
    for gap in found.missing:
        write_line(f"- {gap.kind}: {gap.message}")


def _summary(found: Inspection) -> list[tuple[str, str]]:
    size, shards = format_size(sum(shard.bytes for shard in found.shards)), len(found.shards)
    state = "whole" if found.whole else "incomplete"
    rows = [
        ("model", found.name),
        ("architecture", found.architecture or "unstated"),
        ("files", f"{found.format}, {shards} shard{'s' * (shards > 1)}, {size}, {state}"),
        ("layers", f"{found.layers or 'unstated'}, {found.expert_layers} with routed experts"),
        ("dense weights", format_size(found.dense_bytes)),
    ]
    if found.table_bytes:
        rows.append(("tables on disk", format_size(found.table_bytes)))
    if found.experts:
        used = f", {found.experts_per_token} for each token" if found.experts_per_token else ""
        rows += [
            ("experts", f"{format_size(found.expert_bytes)}: {found.experts} in a layer{used}"),
            ("slices", ", ".join(f"{s.count:,} of {s.bytes:,} bytes" for s in found.slices)),
        ]
    return rows
