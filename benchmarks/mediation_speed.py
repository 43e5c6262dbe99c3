"""Mediation

The links are straight and do not interact, so that every model is right, and there are three confounders. Each call gives every effect with its interval; the indirect one is shown. statsmodels takes 200 parametric draws, which is faster than its bootstrap and than DoWhy. It always fits the straight model, which is less work than the default's curves and interaction.
"""

from functools import partial
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy.special import expit
from statsmodels.stats.mediation import Mediation
from table_peers import answers
from timing import measure, row, section

from causalnb import estimate_mediation

DRAWS = 200
CONFOUNDERS = ["z0", "z1", "z2"]
GRAPH = nx.DiGraph(
    [("t", "m"), ("m", "y"), ("t", "y"), *((z, node) for z in CONFOUNDERS for node in "tmy")]
)
MODELS = {"same model": {"learner": "linear", "interaction": False}, "default": {}}


def table(rows: int) -> pd.DataFrame:
    random = np.random.default_rng(rows)
    z = random.normal(size=(rows, 3))
    t = (random.random(rows) < expit(0.3 * z.sum(1))).astype(float)
    m = 0.7 * t + 0.3 * z.sum(1) + random.normal(size=rows)
    y = 0.5 * t + 0.6 * m + z.sum(1) + random.normal(size=rows)
    return pd.DataFrame(z, columns=CONFOUNDERS).assign(t=t, m=m, y=y)


def ours(data: pd.DataFrame, **options: Any) -> tuple[float, ...]:
    fit = estimate_mediation(data, "t", "y", "m", graph=GRAPH, **options)
    return fit.natural_indirect.interval


def statsmodels(data: pd.DataFrame) -> tuple[float, ...]:
    # Arrays, since with formulas it builds its designs again in every draw.
    design = sm.add_constant(data[["t", *CONFOUNDERS, "m"]].to_numpy())
    outcome = sm.OLS(data["y"].to_numpy(), design)
    mediator = sm.OLS(data["m"].to_numpy(), design[:, :-1].copy())
    fit = Mediation(outcome, mediator, [1, 1], design.shape[1] - 1).fit("parametric", DRAWS)
    return tuple(fit.summary().loc["ACME (control)"].iloc[:3])


if __name__ == "__main__":
    section(__doc__)
    for rows in (1_000, 10_000, 100_000):
        data = table(rows)
        theirs = measure(partial(statsmodels, data), warm_up=rows == 1_000)
        for label, options in MODELS.items():
            mine = measure(partial(ours, data, **options), warm_up=rows == 1_000)
            accuracy = answers(mine.result, theirs.result, 0.7 * 0.6)
            call = f"`estimate_mediation`, {label}"
            row(call, f"{rows:,} rows", mine, "statsmodels", theirs, accuracy)
