"""How often 95% intervals hold the true effect. The tests run the same cases with fewer studies."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy.special import expit, softmax

from causalnb import estimate_effect
from causalnb.core.progress import progress
from causalnb.worlds.scm import SCM, Choice, Coin, Normal
from causalnb.worlds.tables import effort_world, photo_world, priced_photo_world, steps_world

ROWS = 1000
METHODS = ["stratify", "regression", "ipw", "matching", "aipw"]


class Case(NamedTuple):
    sample: Callable[[int], pd.DataFrame]
    truth: float
    arguments: dict[str, Any]


def in_world(world: SCM, treatment: str, outcome: str, **options: Any) -> Case:
    contrast = options.get("treated", 1), options.get("control", 0), options.get("target", "ate")
    arguments = {"treatment": treatment, "outcome": outcome, "graph": world.graph, **options}
    return Case(partial(world.sample, ROWS), world.effect(treatment, outcome, *contrast), arguments)


def schools(seed: int) -> pd.DataFrame:
    """Fifty schools, treated as wholes, each with a shared error. The effect is 1."""
    random = np.random.default_rng(seed)
    school = np.repeat(np.arange(50), ROWS // 50)
    wealth, luck = random.normal(size=(2, 50))
    t = (random.random(50) < expit(0.5 * wealth))[school]
    z = wealth[school] + random.normal(size=ROWS)
    y = t + z + luck[school] + random.normal(size=ROWS)
    return pd.DataFrame({"school": school, "z": z, "t": t, "y": y})


def cases() -> dict[str, Case]:
    straight = SCM(
        a=Normal(),
        b=Normal(),
        c=Coin(),
        t=Coin(lambda a, b, c: expit(0.6 * a - 0.4 * b + 0.5 * c - 0.4)),
        y=Normal(lambda t, a, b, c: t * (1 + 0.5 * a) + a + b + c),
    )
    three_arms = SCM(
        z=Normal(),
        t=Choice([0, 1, 2], lambda z: softmax(z[:, None] * [0, 0.5, -0.5], axis=1)),
        y=Normal(lambda t, z: t**2 + z + 0.3 * t * z),
    )
    dose = SCM(
        z=Normal(),
        t=Normal(lambda z: np.sin(z) + 0.3 * z),
        y=Normal(lambda t, z: t + 0.3 * t**2 + 0.4 * t * z + z**2),
    )
    dose_door = SCM(
        u=Normal(),
        t=Normal(lambda u: u),
        m=Normal(lambda t: 0.5 * t),
        y=Normal(lambda m, u: m + 0.3 * m**2 + u),
        hidden=["u"],
    )
    found = {}
    for method in METHODS:
        for target in ("ate", "att"):
            options = {"method": method, "target": target}
            found[f"{method}, {target}, linear"] = in_world(
                straight, "t", "y", learner="linear", **options
            )
            found[f"{method}, {target}, curved"] = in_world(
                priced_photo_world(), "photo", "score", **options
            )
        found[f"{method}, discrete"] = in_world(
            photo_world(), "photo", "helpful", method=method, learner="linear"
        )
        arguments = {"treatment": "t", "outcome": "y", "confounders": ["z"], "cluster": "school"}
        found[f"{method}, clustered"] = Case(
            schools, 1, arguments | {"method": method, "learner": "linear"}
        )
    found["default, clustered"] = Case(schools, 1, arguments)
    for method in METHODS[1:]:
        found[f"{method}, three arms"] = in_world(
            three_arms, "t", "y", treated=2, control=1, method=method, learner="linear"
        )
    for method in ("regression", "aipw"):
        found[f"{method}, two doses"] = in_world(
            dose, "t", "y", treated=1, control=-0.5, method=method
        )
        slope = {"treatment": "t", "outcome": "y", "confounders": ["z"], "method": method}
        found[f"{method}, slope of a dose"] = Case(partial(dose.sample, ROWS), 1, slope)
    found["frontdoor, three levels"] = in_world(steps_world(), "hint", "solved")
    found["frontdoor, two mediators"] = in_world(effort_world(), "hint", "marks")
    found["frontdoor, att"] = in_world(effort_world(), "hint", "marks", target="att")
    found["frontdoor, two doses"] = in_world(
        dose_door, "t", "y", treated=1, control=0, bootstrap=50
    )
    return found


def _interval(data: pd.DataFrame, arguments: dict[str, Any], seed: int) -> tuple[float, float]:
    # Extrapolating scores every study; refusals would otherwise select the easy ones.
    return estimate_effect(data, **arguments, extrapolate=True, seed=seed).ci


def coverage(case: Case, studies: int) -> float:
    jobs = (delayed(_interval)(case.sample(seed), case.arguments, seed) for seed in range(studies))
    intervals = progress(Parallel(n_jobs=-1, return_as="generator")(jobs), "Studies", studies)
    return float(np.mean([low <= case.truth <= high for low, high in intervals]))


if __name__ == "__main__":
    studies = int(sys.argv[1]) if len(sys.argv) > 1 else 400
    print(f"{studies} studies of {ROWS} rows")
    for name, case in cases().items():
        if all(word in name for word in sys.argv[2:]):
            print(f"{name:<32}{coverage(case, studies):.1%}", flush=True)
