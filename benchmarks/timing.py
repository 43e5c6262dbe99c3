"""Times a call, takes its peak memory, and prints it beside a peer's. It needs Linux.

Peers in other environments import this too, so it needs nothing but NumPy.
"""

import ctypes
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

TARGET = 2.0
REPEAT_FOR = 0.2  # seconds
COLUMNS = ("Call", "Input", "Time", "MiB", "Beside", "Its time", "Its MiB", "Ratio", "Accuracy")


class Timing(NamedTuple):
    """A peer's script prints one as JSON, and `Timing(*run_peer(...))` reads it back."""

    seconds: float
    mebibytes: float
    result: Any = None

    def scaled(self, factor: float) -> "Timing":
        """The time of a peer that was given only a part of the work, scaled to all of it."""
        return self._replace(seconds=self.seconds * factor)


def _mebibytes(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) / 1024


def _timed(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.process_time()
    result = call()
    return time.process_time() - start, result


def measure(call: Callable[[], Any], *, warm_up: bool = True) -> Timing:
    """The median processor time of `call`, and how far it raises the process's resident memory.

    Pass `warm_up=False` for a slow call whose imports and models are already loaded.
    """
    if warm_up:
        call()
    ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed is reused unseen
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = _mebibytes("VmRSS")
    first, result = _timed(call)
    peak, times = _mebibytes("VmHWM") - before, [first]
    while sum(times) < REPEAT_FOR and len(times) < 1000:
        times.append(_timed(call)[0])
    return Timing(statistics.median(times), max(peak, 0), result)


# A child starts with its parent's peak memory, so a small process stands between.
_WAITER = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(f"\\n{used.ru_utime + used.ru_stime} {used.ru_maxrss / 1024}")"""


def measure_command(*command: object, repeats: int = 3) -> Timing:
    """A command's median processor time, the peak of its largest process, and what it prints.

    A `{}` in it becomes an empty folder.
    """
    runs = []
    for _ in range(repeats):
        with TemporaryDirectory() as empty:
            words = [str(word).replace("{}", empty) for word in command]
            run = subprocess.run([sys.executable, "-c", _WAITER, *words], capture_output=True)
        if run.returncode:
            raise RuntimeError(run.stderr.decode())
        printed, _, used = run.stdout.decode().rstrip().rpartition("\n")
        runs.append(Timing(*map(float, used.split()), printed))
    return sorted(runs)[repeats // 2]


def cold(call: Callable[[], Any]) -> Callable[[], Any]:
    """`call`, with an empty cache each time."""

    def uncached() -> Any:
        with TemporaryDirectory() as empty, mock.patch.dict(os.environ, CAUSALNB_CACHE=empty):
            return call()

    return uncached


def gap(ours: Any, theirs: Any) -> str:
    """How far two numerical answers are apart, at most."""
    largest = np.abs(np.asarray(ours, float) - np.asarray(theirs, float)).max()
    return f"within {largest:.0e}" if largest else "equal"


def same(ours: Any, theirs: Any) -> str:
    """The share of two sequences of answers that are equal."""
    share = statistics.mean(bool(a == b) for a, b in zip(ours, theirs, strict=True))
    return "equal" if share == 1 else f"{min(share, 0.999):.1%} the same"


def _cells(timing: Timing) -> list[str]:
    units = [(1, "s"), (1e-3, "ms"), (1e-6, "µs")]
    scale, unit = next((pair for pair in units if timing.seconds >= pair[0]), units[-1])
    return [f"{float(f'{timing.seconds / scale:.3g}'):,g} {unit}", f"{timing.mebibytes:,.0f}"]


def section(docstring: str | None) -> None:
    """Print the title and method, which are a script's docstring, and open its table."""
    print(f"### {(docstring or '').strip()}\n\n| {' | '.join(COLUMNS)} |")
    print("|---|---|--:|--:|---|--:|--:|--:|---|", flush=True)


def row(
    call: str, given: str, ours: Timing, beside: str, theirs: Timing | None, accuracy: str
) -> None:
    """Print one comparison. `call` names what was timed, with public names in backticks."""
    versus = ["", "", ""]
    if theirs:
        ratio = theirs.seconds / ours.seconds
        shown = f"{ratio:,.0f}x" if ratio >= 10 else f"{int(ratio * 10) / 10}x"  # 1.99 is not 2.0
        shown = f"{ratio:.2f}x" if ratio < 0.1 else shown
        versus = [*_cells(theirs), shown if ratio >= TARGET else f"**{shown}**"]
    print(f"| {' | '.join([call, given, *_cells(ours), beside, *versus, accuracy])} |", flush=True)


def compare(
    call: str,
    given: str,
    ours: Callable[[], Any],
    peers: dict[str, Callable[[], Any]],
    accuracy: Callable[[Any, Any], str] = gap,
    *,
    warm_up: bool = True,
) -> None:
    """Measure our call and each peer's, and print the comparison with the fastest peer."""
    mine = measure(ours, warm_up=warm_up)
    others = {name: measure(peer, warm_up=warm_up) for name, peer in peers.items()}
    name = min(others, key=lambda name: others[name].seconds)
    row(call, given, mine, name, others[name], accuracy(mine.result, others[name].result))
