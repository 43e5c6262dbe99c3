"""Checking an estimate

The tables have five confounders, and the learners are linear. `refute` runs 100 simulations each of the placebo, the random common cause and the subsets; DoWhy is timed on 10 and scaled. A placebo should be zero. For ipw, stratify and matching, DoWhy reuses the propensities of the original fit, which is less work and moves ipw's placebo; we have not traced why its placebo for aipw is off. It matches on that one score, where causalnb matches on all five confounders.

`balance` stands beside the same standardised differences and limits in pandas, from the same propensities. `sensitivity` stands beside PySensemakr with each confounder as a benchmark. Its regression is given the curves and products that causalnb fits, ready made; on a long table, a straight regression alone is faster than either.
"""

from functools import partial

import numpy as np
import pandas as pd
from effect_peers import PEERS
from effect_speed import CONFOUNDERS, DOWHY_NAMES, GRAPH, dowhy_fit, table, with_curves
from scipy import stats
from table_peers import fastest_peers
from timing import compare, measure, row, section

from causalnb import balance, estimate_effect, refute, sensitivity

SIMULATIONS, PEER_SIMULATIONS = 100, 10
METHODS = DOWHY_NAMES | {
    "stratify": "backdoor.propensity_score_stratification",
    "matching": "backdoor.propensity_score_matching",
}
REFUTERS = {
    "placebo": ("placebo_treatment_refuter", {"placebo_type": "permute"}),
    "random common cause": ("random_common_cause", {}),
    "subsets": ("data_subset_refuter", {}),
}
linear_estimate = partial(
    estimate_effect, treatment="t", outcome="y", graph=GRAPH, learner="linear"
)


def refutations(data: pd.DataFrame, method: str) -> None:
    estimate = linear_estimate(data, method=method)
    model, *fit = dowhy_fit(data, METHODS[method])

    def with_dowhy() -> float:
        results = [
            model.refute_estimate(*fit, name, num_simulations=PEER_SIMULATIONS, **options)
            for name, options in REFUTERS.values()
        ]
        return np.ravel(results[0].new_effect)[0]

    mine = measure(
        partial(refute, estimate, tests=REFUTERS, simulations=SIMULATIONS), warm_up=False
    )
    theirs = measure(with_dowhy, warm_up=False).scaled(SIMULATIONS / PEER_SIMULATIONS)
    placebos = f"placebo {mine.result.loc['placebo', 'estimate']:z.2f}; its {theirs.result:z.2f}"
    row(f"`refute`, {method}", f"{len(data):,} rows", mine, "DoWhy", theirs, placebos)


def plain_balance(data: pd.DataFrame, chance: pd.Series) -> pd.DataFrame:
    terms = data[CONFOUNDERS]
    terms = terms.join(((terms - terms.mean()) ** 2).add_suffix(" (spread)"))
    t = data["t"].to_numpy()
    treated, control, chance = terms[t], terms[~t], chance.to_numpy()
    after = np.average(treated, 0, 1 / chance[t]) - np.average(control, 0, 1 / (1 - chance[~t]))
    gaps = pd.DataFrame({"before": treated.mean() - control.mean(), "after": after})
    weights = 1 / np.where(t, chance, 1 - chance)
    shares = weights / np.where(t, weights[t].sum(), weights[~t].sum())
    noise = np.sqrt(shares**2 @ (terms - terms.mean()) ** 2) / terms.std()
    limit = (stats.t.ppf(1 - 0.005 / len(noise), len(data) - 1) * noise).clip(lower=0.1)
    return gaps.div(np.sqrt((treated.var() + control.var()) / 2), axis=0).assign(limit=limit)


def reports(tables: list[pd.DataFrame]) -> None:
    estimates = [linear_estimate(data, method="regression") for data in tables]
    for data, estimate in zip(tables, estimates, strict=True):
        compare(
            "`balance`",
            f"{len(data):,} rows",
            partial(balance, estimate),
            {"pandas": partial(plain_balance, data, estimate.propensity["chance"])},
            lambda mine, theirs: f"within {(mine.table - theirs).abs().max().max():.0e}",
        )
    peers = fastest_peers(
        PEERS,
        "effect_peers.py",
        [("hidden_confounder", with_curves(data, min(len(data) // 30, 80))) for data in tables],
    )
    for estimate, (name, theirs) in zip(estimates, peers, strict=True):
        mine = measure(partial(sensitivity, estimate))
        values = f"robustness value {mine.result.robustness_value:.3f}; its {theirs.result:.3f}"
        row("`sensitivity`", f"{estimate.rows:,} rows", mine, name, theirs, values)


if __name__ == "__main__":
    section(__doc__)
    for rows, methods in [(1_000, METHODS), (10_000, METHODS), (100_000, DOWHY_NAMES)]:
        for method in methods:
            refutations(table(rows), method)
    reports([table(1_000), table(100_000)])
