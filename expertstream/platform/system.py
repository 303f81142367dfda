"""What the machine, and any container around us, lets this process use.

Linux's own files come first, because psutil knows nothing of cgroups; psutil covers other systems.
`root` is the file system's root, which tests replace with a made-up tree.
"""

import errno
import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from expertstream.errors import HostError

__all__ = [
    "available_memory",
    "disk_read_bytes",
    "peak_resident_bytes",
    "physical_cores",
    "resident_bytes",
    "swapped_bytes",
]

ROOT = Path("/")


@contextmanager
def _measuring() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = " Raise `ulimit -n`." if error.errno == errno.EMFILE else ""
        raise HostError(f"cannot measure memory: {error.strerror}.{advice}") from None


@_measuring()
def available_memory(root: Path = ROOT) -> int:
    """Bytes that we could take now without swapping, within every cgroup limit above us."""
    available = _table(root / "proc/meminfo").get("MemAvailable")
    if available is None:
        available = int(psutil.virtual_memory().available)
    return max(0, min([available, *_cgroup_headrooms(root)]))


@_measuring()
def resident_bytes() -> int:
    """This process's resident memory now, mapped pages included."""
    return int(psutil.Process().memory_info().rss)


def peak_resident_bytes() -> int:
    """The most that was ever resident. VmHWM, since `ru_maxrss` is inherited from the parent."""
    peak = _table(ROOT / "proc/self/status").get("VmHWM")
    if peak is not None:
        return peak
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def swapped_bytes() -> int:
    """How much of this process is in swap; 0 where the system does not say."""
    return _table(ROOT / "proc/self/status").get("VmSwap", 0)


def disk_read_bytes() -> int:
    """Bytes that this process has had from storage, not the page cache; 0 where unknown."""
    return _table(ROOT / "proc/self/io").get("read_bytes", 0)


def physical_cores(root: Path = ROOT) -> int:
    """Cores that we may run on, counting hardware threads of a core once, within any CPU quota."""
    if hasattr(os, "sched_getaffinity"):
        cpus = root / "sys/devices/system/cpu"
        siblings = {
            _text(cpus / f"cpu{cpu}/topology/thread_siblings_list") or str(cpu)
            for cpu in os.sched_getaffinity(0)
        }
        cores = len(siblings)
    else:
        cores = psutil.cpu_count(logical=False) or 1
    # Rounded down: one throttled thread holds up all the others at the end of each kernel.
    return max(1, min([cores, *map(math.floor, _cgroup_cpu_quotas(root))]))


def _cgroup_headrooms(root: Path) -> Iterator[int]:
    for group in _cgroups(root, "memory"):
        names = ("memory.max", "memory.high", "memory.limit_in_bytes")
        limits = [limit for name in names if (limit := _number(group / name)) is not None]
        if not limits:
            continue
        used = _number(group / "memory.current") or _number(group / "memory.usage_in_bytes") or 0
        # File cache is charged to the group but given up on demand. Version 1 counts a group's
        # children only under "total_". Shared memory is on neither list.
        stat = _table(group / "memory.stat")
        cache = sum(
            stat.get(f"total_{k}", stat.get(k, 0)) for k in ("active_file", "inactive_file")
        )
        yield min(limits) - max(0, used - cache)


def _cgroup_cpu_quotas(root: Path) -> Iterator[float]:
    for group in _cgroups(root, "cpu"):
        quota, _, period = _text(group / "cpu.max").partition(" ")
        if not quota:
            quota, period = _text(group / "cpu.cfs_quota_us"), _text(group / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():  # no quota reads "max" or "-1"
            yield int(quota) / int(period)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of our cgroup and of all visible ones above it, in version 1 and version 2."""
    ours = {}
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            ours["cgroup2"] = Path(path)
        elif controller in controllers.split(","):
            ours["cgroup"] = Path(path)
    for line in _text(root / "proc/self/mountinfo").splitlines():
        mount, _, source = line.partition(" - ")
        kind, *_, options = source.split(" ")
        if kind not in ours or (kind == "cgroup" and controller not in options.split(",")):
            continue
        subtree, mount_point = map(_unescape, mount.split(" ")[3:5])
        # A container often sees only its own subtree, mounted as if it were the top.
        inside = ours[kind].relative_to(subtree) if ours[kind].is_relative_to(subtree) else Path()
        for group in (inside, *inside.parents):
            yield root / mount_point.lstrip("/") / group


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    text = _text(path)
    return int(text) if text.isdigit() else None


def _table(path: Path) -> dict[str, int]:
    """The numbers of a file of `name value` or `name: value kB` lines, kilobytes as bytes."""
    rows = re.findall(r"^(\w+):?[ \t]+(\d+)( kB)?$", _text(path), re.MULTILINE)
    return {name: int(value) * (1024 if unit else 1) for name, value, unit in rows}
