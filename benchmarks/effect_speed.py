"""estimate_effect beside DoWhy: linear learners, 5 confounders, 200 bootstrap draws."""

import logging
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial

import networkx as nx
import numpy as np
import pandas as pd
from dowhy import CausalModel
from scipy.special import expit

from causalnb import estimate_effect

DRAWS = 200
DOWHY_NAMES = {
    "regression": "backdoor.linear_regression",
    "ipw": "backdoor.propensity_score_weighting",
    "aipw": "backdoor.doubly_robust",
}
CONFOUNDERS = [f"z{i}" for i in range(5)]
GRAPH = nx.DiGraph([("t", "y"), *((z, node) for z in CONFOUNDERS for node in "ty")])


def table(rows: int) -> pd.DataFrame:
    random = np.random.default_rng(0)
    z = random.normal(size=(rows, 5))
    t = random.random(rows) < expit(0.3 * z.sum(1))
    return pd.DataFrame(z, columns=CONFOUNDERS).assign(
        t=t, y=2 * t + z.sum(1) + random.normal(size=rows)
    )


def ours(data: pd.DataFrame, method: str) -> tuple[float, ...]:
    fit = estimate_effect(
        data, "t", "y", graph=GRAPH, method=method, learner="linear", bootstrap=DRAWS
    )
    return fit.interval


def dowhy(data: pd.DataFrame, method: str) -> tuple[float, ...]:
    model = CausalModel(data.copy(), "t", "y", graph=GRAPH)
    fit = model.estimate_effect(
        model.identify_effect(),
        DOWHY_NAMES[method],
        confidence_intervals="bootstrap",
        effect_modifiers=[],
        method_params={"num_simulations": DRAWS},
    )
    return fit.value, *np.ravel(fit.get_confidence_intervals())


def timed(call: Callable[[], tuple[float, ...]], repeats: int) -> tuple[float, str]:
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        result = call()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds), "{:.3f} [{:.3f}, {:.3f}]".format(*result)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", module="dowhy")
    print(
        "| rows | method | causalnb (s) | DoWhy (s) | ratio | causalnb | DoWhy |\n"
        + "|---" * 7
        + "|"
    )
    for rows, repeats in [(1_000, 3), (10_000, 3), (100_000, 1)]:
        data = table(rows)
        for method in DOWHY_NAMES:
            fast, our_answer = timed(partial(ours, data, method), 5)
            slow, their_answer = timed(partial(dowhy, data, method), repeats)
            print(
                f"| {rows:,} | {method} | {fast:.3f} | {slow:.2f} | {slow / fast:.0f}x | {our_answer} | {their_answer} |",
                flush=True,
            )
