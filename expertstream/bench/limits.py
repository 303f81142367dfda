"""How close a decoded token came to what this machine's memory and disk allow."""

from dataclasses import dataclass

from expertstream.bench.probes import PROBE_BYTES, disk_bandwidth, memory_bandwidth
from expertstream.checkpoint import tower_files
from expertstream.runtime.runtime import Runtime

_LEAST_PROBE_BYTES = 64 << 20  # a smaller one would measure the processor's cache


@dataclass(frozen=True)
class Traffic:
    """Bytes that the mean decoded token moved."""

    memory_bytes: int
    disk_bytes: int
    disk_bytes_s: float | None


@dataclass(frozen=True)
class Limits(Traffic):
    memory_bytes_s: float | None
    share_reached: float | None  # the token's least possible time, over its real time


def measure_traffic(runtime: Runtime, context: int, disk_bytes: int) -> Traffic:
    """Probes the disk through the open model's own file."""
    needs, bandwidth = runtime.needs, None
    experts = needs.tower_bytes * needs.top_k // needs.experts
    if disk_bytes:
        file = max(tower_files(needs.layers), key=lambda file: file.size)
        bandwidth = disk_bandwidth(file, min(map(min, needs.slice_bytes)), runtime.settings.io)
    memory_bytes = needs.dense_bytes + experts + needs.cache_bytes(context, 1)
    return Traffic(memory_bytes, disk_bytes, bandwidth)


def measure_limits(traffic: Traffic, token_s: float, threads: int, room: int) -> Limits:
    """Probes memory, once the model is closed, in no more than the `room` that it left."""
    if room < _LEAST_PROBE_BYTES:
        return Limits(**vars(traffic), memory_bytes_s=None, share_reached=None)
    bandwidth = memory_bandwidth(threads, min(room, PROBE_BYTES))
    reading_s = traffic.disk_bytes / traffic.disk_bytes_s if traffic.disk_bytes_s else 0
    least_s = max(traffic.memory_bytes / bandwidth, reading_s)
    return Limits(**vars(traffic), memory_bytes_s=bandwidth, share_reached=least_s / token_s)
