"""Estimating an effect

The tables have five confounders, and each call is timed from the table to the interval. Beside DoWhy, both sides take a graph, linear learners and 200 bootstrap draws; DoWhy's interval is timed on 40 draws and scaled.

Cross-fitted AIPW stands beside the faster of DoubleML's IRM and EconML's `LinearDRLearner`, all with five folds and an interval from a formula. For the linear rows, all are given scikit-learn's linear and logistic regressions. For the default learner, the peers are given the same four ridge models and boosted trees, with the curved terms ready made; they average the five, where causalnb fits their weights. Only causalnb checks overlap. Rows under 2x spend most of their time in the scikit-learn fits that both sides run.
"""

import logging
import warnings
from functools import partial
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd
from dowhy import CausalModel
from effect_peers import PEERS
from scipy.special import expit
from sklearn.linear_model import LinearRegression, LogisticRegression
from table_peers import answers, fastest_peers
from timing import Timing, measure, row, section

from causalnb import estimate_effect
from causalnb.foundations.designs import curved_design

DRAWS, PEER_DRAWS, TRUTH = 200, 40, 2
DOWHY_NAMES = {
    "regression": "backdoor.linear_regression",
    "ipw": "backdoor.propensity_score_weighting",
    "aipw": "backdoor.doubly_robust",
}
CONFOUNDERS = [f"z{i}" for i in range(5)]
GRAPH = nx.DiGraph([("t", "y"), *((z, node) for z in CONFOUNDERS for node in "ty")])


def table(rows: int) -> pd.DataFrame:
    random = np.random.default_rng(rows)
    z = random.normal(size=(rows, 5))
    t = random.random(rows) < expit(0.3 * z.sum(1))
    return pd.DataFrame(z, columns=CONFOUNDERS).assign(
        t=t, y=TRUTH * t + z.sum(1) + random.normal(size=rows)
    )


def ours(data: pd.DataFrame, **options: Any) -> tuple[float, ...]:
    return estimate_effect(data, "t", "y", graph=GRAPH, **options).interval


def dowhy_fit(data: pd.DataFrame, method: str, **graph: Any) -> tuple[Any, Any, Any]:
    """DoWhy's model, estimand and estimate."""
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", module="dowhy")
    model = CausalModel(data.copy(), "t", "y", **graph or {"graph": GRAPH})
    estimand = model.identify_effect()
    return model, estimand, model.estimate_effect(estimand, method, effect_modifiers=[])


def dowhy_interval(data: pd.DataFrame, method: str, **graph: Any) -> Timing:
    """The time of DoWhy's estimate and its bootstrap, with the estimate as the result."""
    fit = measure(partial(dowhy_fit, data, method, **graph))
    estimate = fit.result[2]

    def draw() -> None:
        estimate.estimator._bootstrap_estimates = None  # or a repeated call reuses its draws
        estimate.get_confidence_intervals(method="bootstrap", num_simulations=PEER_DRAWS)

    draws = measure(draw, warm_up=False).scaled(DRAWS / PEER_DRAWS)
    return Timing(
        fit.seconds + draws.seconds, max(fit.mebibytes, draws.mebibytes), [estimate.value]
    )


def beside_dowhy(rows: int) -> None:
    data = table(rows)
    for method, name in DOWHY_NAMES.items():
        mine = measure(partial(ours, data, method=method, learner="linear", bootstrap=DRAWS))
        theirs = dowhy_interval(data, name)
        accuracy = answers(mine.result, theirs.result, TRUTH)
        row(f"`estimate_effect`, {method}", f"{rows:,} rows", mine, "DoWhy", theirs, accuracy)


def with_curves(data: pd.DataFrame, budget: int = 120) -> pd.DataFrame:
    curved = pd.DataFrame(curved_design(data[CONFOUNDERS], budget)).add_prefix("x")
    return curved.join(data[["t", "y"]])


def cross_fitted() -> None:
    tables = [table(2_000), table(100_000)]
    cases = [("linear", data) for data in tables] + [
        ("blend", with_curves(data)) for data in tables
    ]
    peers = iter(fastest_peers(PEERS, "effect_peers.py", cases))
    lines = {"learner": LinearRegression(), "propensity_learner": LogisticRegression()}
    for label, options in {"cross-fitted linear": lines, "default learner": {}}.items():
        for data in tables:
            mine = measure(partial(ours, data, **options), warm_up=data is tables[0])
            name, theirs = next(peers)
            accuracy = answers(mine.result, theirs.result, TRUTH)
            row(f"`estimate_effect`, {label}", f"{len(data):,} rows", mine, name, theirs, accuracy)


if __name__ == "__main__":
    section(__doc__)
    for rows in (1_000, 10_000, 100_000):
        beside_dowhy(rows)
    cross_fitted()
