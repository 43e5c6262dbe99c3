"""Choosing whom to treat

`UpliftLearner` is fitted with three folds and predicts as many fresh rows, beside the faster of CausalML 0.18 and EconML 0.17 with the same base learners, on 20 columns. The error is the root mean squared distance from the true effects: ours, then the peer's. The row of defaults sets ours beside the faster of EconML's `DRLearner()` and CausalML's `XGBDRRegressor()`. `qini` stands beside EconML's `DRTester`, which also gives a standard error and a band; CausalML's interval is a slower bootstrap. `policy_value` stands beside a plain version: a logistic and two linear regressions from scikit-learn, doubly robust scores, and their mean and standard error.

Rows under 2x: with trees, nearly all the time is inside scikit-learn's fits and predictions, which both sides make; in DR we fit a model for each arm, where EconML fits one for both. In the linear X, R and DR it is `LogisticRegression`, which both sides fit. On a small table, the rest is our check of the columns and of overlap, which neither peer makes; nor does the plain policy value, which also has no unadjusted estimate.
"""

import json
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
import sklearn
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import cross_val_predict
from timing import Timing, compare, gap, measure, row, section

# This file also runs in the peers' environment, so it imports each library where it is used.
PEERS = ["causalml==0.18.0", "econml==0.17.0", f"scikit-learn=={sklearn.__version__}"]
FOLDS = 3  # CausalML's DR-learner allows no other number
METHODS = ["s", "t", "x", "r", "dr"]
LEARNERS: dict[str, Callable[[], Any]] = {
    "linear": LinearRegression,
    "trees": partial(
        HistGradientBoostingRegressor,
        max_iter=50,
        max_depth=4,
        early_stopping=False,
        random_state=0,
    ),
}
SETTINGS = [("linear", 5_000), ("linear", 200_000), ("trees", 5_000), ("trees", 50_000)]
CASES = [(method, *setting) for setting in SETTINGS for method in METHODS]
CASES.append(("dr", "default", 5_000))
JUDGED_ROWS = [3_000, 50_000]
CONFOUNDERS = list("abcde")

Array = np.ndarray


def table(rows: int, seed: int, columns: int = 20) -> tuple[Array, Array, Array, Array]:
    """Features, a confounded treatment, outcomes and true effects."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, columns))
    t = (random.random(rows) < expit(0.6 * x[:, 0] - 0.4 * x[:, 1] - 0.3)).astype(int)
    effect = 0.5 + 0.5 * x[:, 0] + np.tanh(2 * x[:, 2])
    y = x[:, 0] + np.sin(x[:, 1]) + 0.5 * x[:, 3] * x[:, 4] + t * effect + random.normal(size=rows)
    return x, t, y, effect


def ours(method: str, base: Any, x: Array, t: Array, y: Array, new: Array) -> Array:
    from causalnb import UpliftLearner

    options = {"propensity_learner": LogisticRegression(), "folds": FOLDS}
    model = UpliftLearner(method, base(), **options) if base else UpliftLearner()
    return model.fit(x, y, treatment=t).predict(new)


def causalml(method: str, base: Any, x: Array, t: Array, y: Array, new: Array) -> Array:
    from causalml.inference import meta

    if not base:
        return meta.XGBDRRegressor().fit(x, t, y, seed=0).predict(new)
    # Its own propensity model is a far slower search, so it is handed the one that the others fit.
    if method in ("s", "t"):
        model = (meta.BaseSRegressor if method == "s" else meta.BaseTRegressor)(base())
        return model.fit(x, t, y).predict(new)
    if method == "x":
        chance = LogisticRegression().fit(x, t).predict_proba
        model = meta.BaseXRegressor(base()).fit(x, t, y, p=chance(x)[:, 1])
        return model.predict(new, p=chance(new)[:, 1])
    chances = cross_val_predict(LogisticRegression(), x, t, cv=FOLDS, method="predict_proba")[:, 1]
    if method == "r":
        model = meta.BaseRLearner(base(), n_fold=FOLDS, random_state=0, cv_n_jobs=1)
        return model.fit(x, t, y, p=chances, verbose=False).predict(new)
    return meta.BaseDRRegressor(base()).fit(x, t, y, p=chances, seed=0).predict(new)


def econml(method: str, base: Any, x: Array, t: Array, y: Array, new: Array) -> Array:
    from econml import dml, dr, metalearners

    if not base:
        return dr.DRLearner(random_state=0).fit(y, t, X=x, inference=None).effect(new)
    chance, last = LogisticRegression(), {"model_final": base(), "cv": FOLDS, "random_state": 0}
    model = {
        "s": lambda: metalearners.SLearner(overall_model=base()),
        "t": lambda: metalearners.TLearner(models=base()),
        "x": lambda: metalearners.XLearner(models=base(), propensity_model=chance),
        "r": lambda: dml.NonParamDML(
            model_y=base(), model_t=chance, discrete_treatment=True, **last
        ),
        "dr": lambda: dr.DRLearner(model_regression=base(), model_propensity=chance, **last),
    }[method]()
    return model.fit(y, t, X=x, inference=None).effect(new)


def learn(library: Callable[..., Array]) -> Iterator[Timing]:
    """For each case, the time, with the error as its result."""
    for method, learner, rows in CASES:
        (x, t, y, _), (new, _, _, effect) = table(rows, 10), table(rows, 11)
        call = partial(library, method, LEARNERS.get(learner), x, t, y, new)
        timing = measure(call, warm_up=learner == "linear")
        yield timing._replace(result=float(np.sqrt(np.mean((timing.result.ravel() - effect) ** 2))))


def dr_tester(x: Array, t: Array, y: Array, _: Array) -> list[float]:
    from econml.validate import DRTester

    ranking = SimpleNamespace(effect=lambda X, T0, T1: X[:, 2])
    models = {"model_regression": LinearRegression(), "model_propensity": LogisticRegression()}
    tester = DRTester(**models, cate=ranking, cv=2).fit_nuisance(x, t, y)
    found = tester.evaluate_uplift(x, x, percentiles=np.linspace(2.5, 97.5, 20))
    return [float(found.params[0]), float(found.errs[0])]


def plain_policy_value(data: pd.DataFrame) -> tuple[float, float]:
    x, t, y = (data[part].to_numpy() for part in (CONFOUNDERS, "t", "y"))
    chance = LogisticRegression().fit(x, t).predict_proba(x)[:, 1]
    zero, one = (LinearRegression().fit(x[t == arm], y[t == arm]).predict(x) for arm in (0, 1))
    scores = one - zero + t * (y - one) / chance - (1 - t) * (y - zero) / (1 - chance)
    gains = data["chosen"].to_numpy() * (scores - 0.5)
    return gains.mean(), gains.std() / np.sqrt(len(gains))


def judge(rows: int, tester: Timing) -> None:
    from causalnb import policy_value, qini

    x, t, y, _ = table(rows, 12, len(CONFOUNDERS))
    data = pd.DataFrame(x, columns=CONFOUNDERS).assign(t=t, y=y, chosen=x[:, 2] > 0)
    options = {"confounders": CONFOUNDERS, "learner": "linear"}
    given = f"{rows:,} rows, linear"
    mine = measure(lambda: qini(data, "t", "y", "c", **options))
    both = "{:.3f} ± {:.3f}; {:.3f} ± {:.3f}".format(
        mine.result.value, mine.result.se, *tester.result
    )
    row("`qini`", given, mine, "EconML", tester, both)
    compare(
        "`policy_value`",
        given,
        lambda: policy_value(data, "t", "y", "chosen", cost=0.5, **options),
        {"plain": lambda: plain_policy_value(data)},
        lambda found, plain: gap([found.value, found.se], plain),
    )


def peers_half() -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    tables = (table(rows, 12, len(CONFOUNDERS)) for rows in JUDGED_ROWS)
    testers = [measure(partial(dr_tester, *each)) for each in tables]
    print(json.dumps([list(learn(causalml)), list(learn(econml)), testers]))


def main() -> None:
    from peers import run_peer

    *libraries, testers = run_peer(PEERS, Path(__file__), "peers")
    section(__doc__)
    for (method, learner, rows), mine, *others in zip(CASES, learn(ours), *libraries, strict=True):
        timings = (Timing(*other) for other in others)
        theirs, name = min(zip(timings, ["CausalML", "EconML"], strict=True))
        errors = f"error {mine.result:.3f}; {theirs.result:.3f}"
        call = f"`UpliftLearner`, {method.upper()}"
        row(call, f"{rows:,} rows, {learner}", mine, name, theirs, errors)
    for rows, tester in zip(JUDGED_ROWS, testers, strict=True):
        judge(rows, Timing(*tester))


if __name__ == "__main__":
    peers_half() if sys.argv[1:] else main()
