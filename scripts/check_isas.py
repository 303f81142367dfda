"""Run the kernels of instruction sets that this machine lacks, and compare with the portable ones.

Needs an x86-64 Linux machine with AVX2, and Debian's gcc, qemu-user, gcc-aarch64-linux-gnu and
libc6-dev-arm64-cross. It takes a few minutes for all types.

- neon runs under qemu, and must give the same bits.
- nehalem is the portable code for a processor without AVX, FMA or F16C, under qemu. It rounds
  products before adding them, so it must only agree closely.
- qemu cannot run avxvnni or avx512vnni. They are compiled for a processor that has them, and then
  run here with their one dot instruction written out. They must give the same bits.
"""

import argparse
import ctypes
import functools
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from expertstream_native.build import SHARED, build
from expertstream_native.formats import FORMATS
from expertstream_native.isa import ISAS, PORTABLE
from expertstream_native.objects import Library, host
from expertstream_native.self_check import Run, call, results

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.native.targets import TARGETS, with_dot_written_out

HARNESS = Path(__file__).with_suffix(".c")
EMULATED = {  # the instruction set, the compiler that links it, and the emulator
    "neon": ("neon", "aarch64-linux-gnu-gcc", "qemu-aarch64 -L /usr/aarch64-linux-gnu"),
    "nehalem": ("portable", "gcc", "qemu-x86_64 -cpu Nehalem"),
}


@functools.cache
def portable(name: str) -> Library:
    return Library(build(name, PORTABLE, host()))


def emulated(code: bytes, compiler: str, emulator: str, folder: Path) -> Run:
    """Each call is a process, which is sent the arguments and sends the arrays back."""
    harness, library, object_file = folder / compiler, folder / "kernels.so", folder / "kernels.o"
    if not harness.exists():
        subprocess.run([compiler, "-O1", HARNESS, "-o", harness], check=True)
    object_file.write_bytes(code)
    # Only the C library: a call for the compiler's helpers, which a process may lack, fails here.
    link = [compiler, "-shared", "-nostdlib", "-Wl,-z,defs", object_file, "-lc", "-o", library]
    subprocess.run(link, check=True)

    def run(symbol: str, *arguments: int | np.ndarray) -> None:
        arrays = [each for each in arguments if isinstance(each, np.ndarray)]
        words = [f"*{a.nbytes}" if isinstance(a, np.ndarray) else str(a) for a in arguments]
        command = [*emulator.split(), str(harness), str(library), symbol, *words]
        sent = b"".join(array.tobytes() for array in arrays)
        answer = subprocess.run(command, input=sent, stdout=subprocess.PIPE, check=True).stdout
        assert len(answer) == len(sent)
        for array in arrays:
            ctypes.memmove(array.ctypes.data, answer, array.nbytes)
            answer = answer[array.nbytes :]

    return run


def close(found: np.ndarray, expected: np.ndarray) -> bool:
    if found.dtype != np.float32:
        return np.array_equal(found, expected)
    return bool(np.abs(found - expected).max() <= 1e-5 * np.abs(expected).max())


def failures(name: str, machine: str, folder: Path) -> list[str]:
    if machine in EMULATED:
        isa_name, compiler, emulator = EMULATED[machine]
        isa = ISAS[isa_name]
        run = emulated(build(name, isa, TARGETS[machine]), compiler, emulator, folder)
    else:
        build(name, ISAS[machine], TARGETS[machine])
        isa = with_dot_written_out(machine)
        run = functools.partial(call, Library(build(name, isa, host())))
    helpers = portable(name), portable(SHARED)
    found = results(name, isa, run, *helpers)
    expected = results(name, PORTABLE, functools.partial(call, portable(name)), *helpers)
    agree: Callable[..., bool] = close if machine == "nehalem" else np.array_equal
    return [routine for routine in found if not agree(found[routine], expected[routine])]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("types", nargs="*", default=[SHARED, *FORMATS])
    parser.add_argument("--machines", nargs="+", choices=TARGETS, default=list(TARGETS))
    arguments = parser.parse_args()
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.types:
            for machine in arguments.machines:
                wrong = failures(name, machine, Path(folder))
                failed |= bool(wrong)
                print(f"{name:8} {machine:11}", f"WRONG: {wrong}" if wrong else "ok", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
