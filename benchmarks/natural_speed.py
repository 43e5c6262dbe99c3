"""Natural experiments

Each estimator stands beside the fastest of its peers that give an interval: ivmodels, linearmodels and pyfixest for instruments, with three covariates; diff-diff and pyfixest for panels; rdrobust and its Rust port at a cutoff, each choosing its own bandwidth. pysyncon fits the placebo units too, but gives no interval. The peers' bandwidths, time-series models and two-way fixed effects differ from causalnb's, and so do their answers.

DoWhy's instrumental estimator takes no covariates, and has an interval only from a bootstrap. So its row has no covariates on either side, and 200 draws for DoWhy, timed on 40 and scaled. On a few thousand rows, `regression_discontinuity` is near or under 2x: its time is the fixed cost of a few hundred small NumPy and pandas calls, where the peer is compiled.
"""

from functools import partial

import numpy as np
import pandas as pd
from effect_speed import dowhy_interval
from natural_peers import COVARIATES
from table_peers import answers, fastest_peers
from timing import measure, row, section

import causalnb
from causalnb.worlds.policies import city_panel, featured_world, forum_panel, site_series

PEERS = [
    "diff-diff==3.13.0",
    "ivmodels==0.10.0",
    "linearmodels==7.1",
    "pyfixest==0.60.0",
    "pysyncon==1.7.0",
    "rdrobust==2.1.1",
    "rdrobust-rust==0.1.1",
]
SERIES_PEERS = ["pycausalimpact==0.1.1", "pandas<3", "statsmodels<0.15"]


def instrumented(rows: int) -> pd.DataFrame:
    z, hidden, noise, *seen = np.random.default_rng(rows).normal(size=(6, rows))
    dose = 0.5 * z + hidden + seen[0]
    columns = dict(zip(COVARIATES, seen, strict=True))
    return pd.DataFrame({"z": z, "t": dose, "y": dose + hidden + sum(seen) + noise, **columns})


def cases() -> list[tuple[str, pd.DataFrame, dict, float]]:
    """Each estimator's name, a table, the other arguments, and the true effect."""
    found = []
    for rows in (4_000, 400_000):
        roles = {"treatment": "t", "outcome": "y", "instruments": "z", "covariates": COVARIATES}
        found.append(("instrumental_variables", instrumented(rows), roles, 1))
    for data in (forum_panel(120, 12, seed=1), forum_panel(10_000, 24, seed=1)):
        roles = {"treatment": "prompt", "outcome": "hostile", "unit": "forum", "time": "month"}
        found.append(("difference_in_differences", data, roles, data.query("prompt").effect.mean()))
    for rows in (3_000, 200_000):
        roles = {"running": "score", "outcome": "readers", "cutoff": 0}
        found.append(("regression_discontinuity", featured_world().sample(rows, 1), roles, 1))
    for data in (city_panel(25, seed=1), city_panel(80, 80, 60, seed=1)):
        roles = {"treatment": "paywall", "outcome": "visits", "unit": "city", "time": "month"}
        found.append(("synthetic_control", data, roles, data.query("paywall").effect.mean()))
    for data in (site_series(seed=1), site_series(1500, 1400, seed=1)):
        after = data["effect"][data["effect"] != 0]
        roles = {"outcome": "signups", "start": after.index[0], "controls": "searches"}
        found.append(("time_series_impact", data, roles, after.mean()))
    return found


if __name__ == "__main__":
    section(__doc__)
    every = cases()
    jobs = [case[:2] for case in every]
    peers = fastest_peers(PEERS, "natural_peers.py", jobs[:-2])
    peers += fastest_peers(SERIES_PEERS, "natural_peers.py", jobs[-2:])
    data, roles = every[1][1][["z", "t", "y"]], every[1][2] | {"covariates": None}
    every.insert(2, ("instrumental_variables", data, roles, 1))
    dowhy = dowhy_interval(data, "iv.instrumental_variable", instruments=["z"], common_causes=[])
    peers.insert(2, ("DoWhy, no covariates", dowhy))
    for (name, data, roles, truth), (peer, theirs) in zip(every, peers, strict=True):
        mine = measure(partial(getattr(causalnb, name), data, **roles))
        accuracy = answers(mine.result.interval, theirs.result, truth)
        row(f"`{name}`", f"{len(data):,} rows", mine, peer, theirs, accuracy)
