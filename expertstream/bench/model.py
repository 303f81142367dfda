"""Time a whole model: a prompt in one call, then given tokens one at a time."""

import hashlib
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import expertstream
from expertstream.bench.limits import Limits, measure_limits, measure_traffic
from expertstream.bench.source import weight_source
from expertstream.bench.tokens import built_in_token_ids, read_token_ids
from expertstream.errors import ContextFullError, InputError
from expertstream.platform import system

if TYPE_CHECKING:
    from expertstream.model import Model

DEFAULT_PREFILL = 512
DEFAULT_DECODE = 128


@dataclass(frozen=True)
class ModelResult:
    path: str
    load_s: float
    prefill_tokens: int
    prefill_tok_s: float
    decode_tokens: int
    decode_tok_s: float
    decode_token_s: dict[str, float]  # the mean token's seconds, by what they went on
    decode_read_bytes: int
    decode_hit_rate: float | None
    decode_source: str
    peak_rss_bytes: int
    store: dict[str, int] | None
    nll: float
    logits_sha256: str
    argmax: list[int]
    limits: Limits | None = None


def measure_model(
    source: str,
    token_file: Path | None,
    prefill: int | None,
    decode: int | None,
    knobs: Mapping[str, Any],
) -> ModelResult:
    """Open a model and time it from an empty store. Its context is just what the tokens need."""
    if token_file is None:
        ids = None
        prefill, decode = prefill or DEFAULT_PREFILL, decode or DEFAULT_DECODE
    else:
        ids = read_token_ids(token_file)
        prefill, decode = _split(len(ids), prefill, decode)
    count = prefill + decode
    started = time.perf_counter()
    with expertstream.load(source, **{"context": count, **knobs}) as model:
        load_s = time.perf_counter() - started
        if count > model.context:
            raise ContextFullError(
                f"{count} tokens do not fit the context of {model.context}: "
                "lower --prefill or --decode"
            )
        if ids is None:
            ids = built_in_token_ids(model.tokenize, count)
        if max(ids) >= model.vocabulary_size:
            raise InputError(
                f"token id {max(ids)} is not in this model's vocabulary, "
                f"which runs from 0 to {model.vocabulary_size - 1}"
            )
        result = _measure(model, ids[:prefill], ids[prefill:count], load_s)
        runtime = model._runtime
        traffic = measure_traffic(runtime, count - decode // 2, result.decode_read_bytes // decode)
    room = result.peak_rss_bytes - system.resident_bytes() - (32 << 20)
    limits = measure_limits(traffic, 1 / result.decode_tok_s, runtime.settings.threads, room)
    return replace(result, limits=limits)


def _split(available: int, prefill: int | None, decode: int | None) -> tuple[int, int]:
    """How many of a file's tokens form the prompt, and how many are decoded."""
    if prefill is None:
        prefill = max(1, available - (decode or min(DEFAULT_DECODE, available // 2)))
    decode = decode or max(1, available - prefill)
    if prefill + decode > available:
        raise InputError(
            f"the token file holds {available} ids, too few for a prompt of {prefill} and "
            f"{decode} to decode: lower --prefill or --decode, or give more"
        )
    return prefill, decode


def _measure(model: "Model", prompt: list[int], rest: list[int], load_s: float) -> ModelResult:
    sequence = model.sequence()
    started = time.perf_counter()
    logits = sequence.feed(prompt)
    prefill_s = time.perf_counter() - started

    stats_before, timings_before = model.stats, dict(model.timings)
    read_before = system.disk_read_bytes()
    digest, argmax, surprises, decode_s = hashlib.sha256(), [], [], 0.0
    for token in rest:
        digest.update(logits.tobytes())
        argmax.append(int(logits.argmax()))
        surprises.append(surprise(logits, token))
        started = time.perf_counter()
        logits = sequence.feed([token])
        decode_s += time.perf_counter() - started
    read_bytes = system.disk_read_bytes() - read_before

    stats, streamed = model.stats - stats_before, model.path == "streamed"
    # An exhausted slice comes through the mapping, where its bytes go uncounted.
    fetched = stats.bytes if streamed and not stats.exhausted else None
    return ModelResult(
        path=model.path,
        load_s=load_s,
        prefill_tokens=len(prompt),
        prefill_tok_s=len(prompt) / prefill_s,
        decode_tokens=len(rest),
        decode_tok_s=len(rest) / decode_s,
        decode_token_s={
            name: (seconds - timings_before[name]) / len(rest)
            for name, seconds in model.timings.items()
        },
        decode_read_bytes=read_bytes,
        decode_hit_rate=stats.hit_rate if streamed else None,
        decode_source=weight_source(fetched, read_bytes),
        peak_rss_bytes=system.peak_resident_bytes(),
        store=model.store_info,
        nll=float(np.mean(surprises)),
        logits_sha256=digest.hexdigest(),
        argmax=argmax,
    )


def surprise(logits: np.ndarray, token: int) -> float:
    """The negative log of the probability that the logits gave this token."""
    relative = np.subtract(logits, logits.max(), dtype=np.float64)
    return float(np.log(np.sum(np.exp(relative))) - relative[token])
