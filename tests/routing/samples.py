"""Small traces, made in memory or written out in each format."""

import json

import numpy as np

from expertstream.routing.trace import BATCH, Trace
from expertstream.routing.trace_format import TraceWriter
from expertstream.store.counters import Counters
from expertstream.store.layout import uniform_layout
from expertstream.store.policies import PolicyOptions


def routing(tokens, layers=4, experts=16, k=2, skew=1.0, seed=0):
    """[tokens, layers, k] ids. An expert's chance falls with its rank to the power of `skew`."""
    rng = np.random.default_rng(seed)
    ranks = rng.permuted(np.tile(np.arange(1, experts + 1), (layers, 1)), axis=1)
    scores = rng.gumbel(size=(tokens, layers, experts)) - skew * np.log(ranks)
    return np.argsort(-scores, axis=2)[:, :, :k].astype(np.int32)


def batches_of(routed, prompt):
    """(layer, ids, is prompt, position) as a runtime sees them: the prompt is one batch."""
    layers = range(routed.shape[1])
    if prompt:
        yield from ((layer, routed[:prompt, layer], True, 0) for layer in layers)
    for at in range(prompt, len(routed)):
        yield from ((layer, routed[at : at + 1, layer], False, at) for layer in layers)


def trace_of(*requests, experts=16, prompt=0):
    rows, ids = [], []
    for request, routed in enumerate(map(np.asarray, requests)):
        for layer, batch, is_prompt, position in batches_of(routed, prompt):
            rows.append((request, is_prompt, layer, position, *batch.shape, 0, 0, False))
            ids += batch.ravel().tolist()
    layers = routed.shape[1]
    sizes = ((100, 100, 150),) * layers
    return Trace("toy", layers, experts, sizes, np.array(rows, BATCH), np.array(ids, np.int32))


def write_own(path, routed, experts=16, prompt=0):
    sizes = ((100, 100, 150),) * routed.shape[1]
    writer = TraceWriter(path, "toy", experts, sizes, PolicyOptions())
    writer.layout(uniform_layout(experts, sizes, 30, 150))
    for batch in batches_of(routed, prompt):
        writer.batch(*batch, 2, 2)
    writer.summary(Counters(hits=1), fixed_bytes=1 << 20, compute_s=1e-4, disk_bytes_per_s=1e6)
    writer.close()
    return path


def csv_text(routed, experts=16, prompt=0):
    lines = ["# route_trace v1", f"# model=/models/toy.gguf n_expert={experts}"]
    lines += [f"# layer={layer} expert_bytes=350" for layer in range(routed.shape[1])]
    lines.append("turn,phase,step,layer,slot,expert,weight")
    for layer, batch, is_prompt, first in batches_of(routed, prompt):
        for (token, rank), expert in np.ndenumerate(batch):
            lines.append(f"0,{int(not is_prompt)},{first + token},{layer},{rank},{expert},0.5")
    return "\n".join(lines) + "\n"


def jsonl_text(routed):
    return "".join(
        json.dumps({"tok": n, "layers": t}) + "\n" for n, t in enumerate(routed.tolist())
    )
