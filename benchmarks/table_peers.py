"""Sends tables to a script of peers in another environment, and brings back their timings."""

import json
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from peers import run_peer
from timing import Timing, measure

Calls = dict[str, Callable[[], Any]]


def fastest_peers(
    requirements: Sequence[str], script: str, cases: Sequence[tuple[str, pd.DataFrame]]
) -> list[tuple[str, Timing]]:
    """For each job of the script and its table, the fastest peer's name and timing."""
    with TemporaryDirectory() as folder:
        paths = [Path(folder, f"{job}-{number}.npz") for number, (job, _) in enumerate(cases)]
        for path, (_, table) in zip(paths, cases, strict=True):
            np.savez(path, **{name: table[name] for name in table})
        found = run_peer(requirements, Path(__file__).with_name(script), *paths)
    return [(name, Timing(*timing)) for name, timing in found]


def serve(*jobs: Callable[[pd.DataFrame], Calls]) -> None:
    """The peers' side. Each job's first table also warms its calls up."""
    warnings.simplefilter("ignore")
    by_name, warm, found = {job.__name__: job for job in jobs}, set(), []
    for path in map(Path, sys.argv[1:]):
        job = path.stem.split("-")[0]
        with np.load(path) as arrays:
            calls = by_name[job](pd.DataFrame(dict(arrays)))
        timings = {name: measure(call, warm_up=job not in warm) for name, call in calls.items()}
        found.append(min(timings.items(), key=lambda pair: pair[1].seconds))
        warm.add(job)
    print("\n" + json.dumps(found, default=float))


def answers(ours: Sequence[float], theirs: Sequence[float], truth: float) -> str:
    """Both estimates, each with its interval if it has one, and the true effect."""
    shown = [
        f"{value:.3f}" + (" [{:.3f}, {:.3f}]".format(*ends) if ends else "")
        for value, *ends in (ours, theirs)
    ]
    return f"{shown[0]}; its {shown[1]}; true {truth:.3g}"
