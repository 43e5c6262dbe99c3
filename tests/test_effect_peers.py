"""estimate_effect against other libraries, and against calculations written out in full."""

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from causaldata import nhefs_complete
from dowhy import CausalModel
from effect_speed import CONFOUNDERS, GRAPH, table
from pgmpy.inference import CausalInference
from pgmpy.models import DiscreteBayesianNetwork
from scipy.spatial.distance import cdist
from sklearn.linear_model import LinearRegression, LogisticRegression

from causalnb import estimate_effect
from causalnb.foundations import backdoor
from causalnb.foundations.designs import straight_design
from causalnb.foundations.frontdoor import frontdoor, frontdoor_formula
from causalnb.foundations.linear import Linear
from causalnb.foundations.study import make_study
from causalnb.worlds.tables import effort_world, hint_world, photo_world, steps_world

pytestmark = pytest.mark.filterwarnings("ignore:::dowhy", "ignore:::pgmpy")


@pytest.mark.parametrize(
    ("method", "target", "name", "parameters"),
    [
        ("regression", "ate", "linear_regression", {}),
        ("ipw", "ate", "propensity_score_weighting", {"weighting_scheme": "ips_normalized_weight"}),
        ("ipw", "att", "propensity_score_weighting", {"weighting_scheme": "ips_normalized_weight"}),
        ("aipw", "ate", "doubly_robust", {}),
    ],
)
def test_agrees_with_dowhy(method, target, name, parameters):
    data = table(2000)
    if method != "regression":  # DoWhy's defaults penalise and clip the propensity
        exact = LogisticRegression(C=np.inf, tol=1e-10)
        parameters = parameters | {
            "propensity_score_model": exact,
            "min_ps_score": 1e-6,
            "max_ps_score": 1 - 1e-6,
        }
    model = CausalModel(data.copy(), "t", "y", graph=GRAPH)
    theirs = model.estimate_effect(
        model.identify_effect(),
        f"backdoor.{name}",
        target_units=target,
        method_params=parameters,
        effect_modifiers=CONFOUNDERS if method == "regression" else [],
    )
    ours = estimate_effect(
        data, "t", "y", graph=GRAPH, method=method, learner="linear", target=target
    )
    assert ours.value == pytest.approx(theirs.value, abs=2e-3 if method == "aipw" else 1e-4)


def network_of(world):
    """The world's exact conditional tables, as a pgmpy network."""
    from pgmpy.factors.discrete import TabularCPD

    network = DiscreteBayesianNetwork(world.graph.edges)
    for node in world.graph:
        parents = list(world.graph.pred[node])
        joint = world.distribution(node, *parents)
        states = {
            name: sorted(set(joint.index.get_level_values(name))) for name in [node, *parents]
        }
        values = joint.to_numpy().reshape(len(states[node]), -1)
        sizes = [len(states[parent]) for parent in parents]
        network.add_cpds(
            TabularCPD(node, len(values), values / values.sum(0), parents, sizes, states)
        )
    return network


@pytest.mark.parametrize(
    ("world", "treatment", "outcome"),
    [
        (photo_world(), "photo", "helpful"),
        (hint_world(), "hint", "solved"),
        (steps_world(), "hint", "solved"),
    ],
)
def test_equals_pgmpy_on_a_table_with_the_exact_frequencies(world, treatment, outcome):
    network = network_of(world)
    do = [
        CausalInference(network).query([outcome], {treatment: arm}, show_progress=False).values[1]
        for arm in (0, 1)
    ]
    joint = world.distribution(*(name for name in world.mechanisms if name not in world.hidden))
    data = joint.index.repeat((joint * 20_000).round().astype(int)).to_frame(index=False)
    assert len(data) == 20_000
    method = "auto" if world.hidden else "stratify"
    estimate = estimate_effect(data, treatment, outcome, graph=network, method=method, bootstrap=20)
    assert estimate.value == pytest.approx(do[1] - do[0], abs=1e-8)
    for mediator in estimate.mediators:
        shares = pd.crosstab(data[treatment], data[mediator], normalize=True)
        assert frontdoor_formula(
            shares, data.pivot_table(outcome, treatment, mediator)
        ) == pytest.approx(do)


def test_nhefs_gives_the_textbook_figure():
    data = nhefs_complete.load_pandas().data
    amounts = ["age", "smokeintensity", "smokeyrs", "wt71"]
    data = data.join(data[amounts].pow(2).add_suffix("_2"))
    columns = [
        "sex",
        "race",
        "education",
        "exercise",
        "active",
        *amounts,
        *(f"{a}_2" for a in amounts),
    ]
    for method in ("ipw", "regression"):
        fit = estimate_effect(
            data, "qsmk", "wt82_71", confounders=columns, method=method, learner="linear"
        )
        assert 3.4 < fit.value < 3.5


@pytest.mark.parametrize("target", ["ate", "att"])
def test_matching_equals_a_loop_over_rows(target):
    data = table(300)
    z, t, y = data[CONFOUNDERS].to_numpy(), data["t"].to_numpy(), data["y"].to_numpy()
    apart = cdist(z / z.std(0), z / z.std(0)) + np.diag(np.full(300, np.inf))
    other, same = (
        np.where(mask, apart, np.inf).argmin(1) for mask in (t != t[:, None], t == t[:, None])
    )
    fitted = np.array(
        [LinearRegression().fit(z[t == arm], y[t == arm]).predict(z) for arm in (0, 1)]
    )
    rows = np.flatnonzero(t) if target == "att" else np.arange(300)
    effects = np.array(
        [
            (2 * t[i] - 1) * (y[i] - y[other[i]] - fitted[1 - t[i], i] + fitted[1 - t[i], other[i]])
            for i in rows
        ]
    )
    errors, uses = y - np.where(t, *fitted[::-1]), np.bincount(other[rows], minlength=300)
    reuse = uses * (uses - 1) if target == "att" else uses * (uses + 1)
    variance = effects.var() / len(rows) + reuse @ (errors - errors[same]) ** 2 / 2 / len(rows) ** 2
    fit = estimate_effect(
        data, "t", "y", confounders=CONFOUNDERS, method="matching", learner="linear", target=target
    )
    assert (fit.value, fit.se) == pytest.approx((effects.mean(), variance**0.5))


def test_on_discrete_data_every_method_is_stratification():
    data = photo_world().sample(2000)
    means = data.pivot_table("helpful", "category", "photo")
    expected = (means[1] - means[0])[data["category"]].mean()
    for method in ("stratify", "regression", "ipw", "matching", "aipw"):
        fit = estimate_effect(
            data, "photo", "helpful", confounders="category", method=method, learner="linear"
        )
        assert fit.value == pytest.approx(expected, abs=1e-5)


def test_a_linear_dose_is_least_squares_with_robust_errors():
    data = table(2000).assign(t=lambda d: d["z0"] + d["z1"] ** 3, group=np.arange(2000) % 200)
    fit = estimate_effect(
        data, "t", "y", confounders=CONFOUNDERS, learner="linear", cluster="group"
    )
    theirs = smf.ols("y ~ t + " + " + ".join(CONFOUNDERS), data).fit(
        cov_type="cluster", cov_kwds={"groups": data["group"]}
    )
    assert fit.value == pytest.approx(theirs.params["t"])
    assert fit.se == pytest.approx(theirs.bse["t"], rel=0.05)


@pytest.mark.parametrize("estimator", [backdoor.regression, backdoor.ipw, backdoor.aipw, frontdoor])
@pytest.mark.parametrize("draws", [1, 12])  # the two ways of forming the normal equations
def test_a_batch_of_counts_equals_refitting_each_resample(estimator, draws):
    data = effort_world().sample(600, reveal=True)

    def fit(rows, counts=1.0):
        study = make_study(rows, "hint", "marks", ["struggling"], ["minutes"])
        learners = [Linear(straight_design(study.confounders))]
        if estimator is frontdoor:
            learners.insert(0, Linear(straight_design(rows[["struggling", "minutes"]])))
        return estimator(study, *learners, counts)

    counts = np.random.default_rng(0).multinomial(600, np.full(600, 1 / 600), draws)
    refits = [fit(data.loc[data.index.repeat(draw)]) for draw in counts]
    assert fit(data, counts.astype(float)) == pytest.approx(np.array(refits), abs=1e-3)


def test_graph_forms_are_interchangeable():
    data, edges = table(500), [("z0", "t"), ("z0", "y"), ("t", "y")]
    forms = ["z0 -> t, y; t -> y", edges, nx.DiGraph(edges), DiscreteBayesianNetwork(edges)]
    assert (
        len({estimate_effect(data, "t", "y", graph=g, learner="linear").value for g in forms}) == 1
    )
