"""What estimate_effect does with the tables that people really have."""

import numpy as np
import pandas as pd
import pytest
from causaldata import cps_mixtape, nsw_mixtape
from scipy.special import expit
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression

from causalnb import SCM, InputError, OverlapError, balance, estimate_effect
from causalnb.foundations.designs import curved_design
from causalnb.worlds.scm import Choice, Coin, Normal
from causalnb.worlds.tables import hint_world

WORLD = SCM(
    z=Normal(),
    g=Choice(["a", "b", "c"]),
    t=Coin(lambda z, g: expit(0.7 * z + (g == "a") - 0.3)),
    y=Normal(lambda t, z, g: 2 * t + z + 2 * (g == "a")),
)
DATA = WORLD.sample(1000)
METHODS = ["stratify", "regression", "ipw", "matching", "aipw"]


def fit(data=DATA, treatment="t", outcome="y", **options):
    return estimate_effect(
        data, treatment, outcome, **{"confounders": ["z", "g"], "learner": "linear"} | options
    )


@pytest.mark.parametrize(
    "changed",
    [
        DATA.assign(t=DATA["t"] == 1),
        DATA.assign(t=DATA["t"].map({0: "No", 1: "yes "})),
        DATA.assign(t=DATA["t"].map({0: "FALSE", 1: "TRUE"}).astype("category")),
        DATA.assign(t=DATA["t"].astype("float32")),
        DATA.convert_dtypes(),
        DATA.convert_dtypes(dtype_backend="pyarrow"),
        DATA.astype(object),
        DATA.assign(g=pd.Categorical(DATA["g"], ["unused", "c", "b", "a"])),
        DATA.assign(z=pd.Timestamp("2020-01-01", tz="UTC") + pd.to_timedelta(DATA["z"], "D")),
        DATA.assign(z=1e9 + 1e6 * DATA["z"], y=DATA["y"] + 1e6),
        DATA.assign(unused=np.nan),
        DATA.set_axis([7] * 1000),
        DATA.set_index(["g", "t"], drop=False),
        DATA.sample(frac=1, random_state=0),
    ],
    ids=range(14),
)
@pytest.mark.parametrize("method", ["aipw", "matching"])
def test_the_same_data_in_another_form_gives_the_same_answer(changed, method):
    before = changed.copy()
    assert fit(changed, method=method).value == pytest.approx(fit(method=method).value, abs=1e-5)
    pd.testing.assert_frame_equal(changed, before)


def test_any_column_name():
    names = {"z": 0, "g": "group (a; b)", "t": "<b>dose $x^$", "y": "体重 kg"}
    graph = '0, "group (a; b)" -> <b>dose $x^$, 体重 kg; <b>dose $x^$ -> 体重 kg'
    estimate = fit(
        DATA.rename(columns=names), names["t"], names["y"], graph=graph, confounders=None
    )
    assert estimate.value == pytest.approx(fit().value)
    assert "<b>" not in estimate._repr_html_()
    fit(DATA.rename(columns={"t": names["t"]}), names["t"]).plot().canvas.draw()


def test_the_sign_follows_treated_and_control():
    labelled = DATA.assign(t=DATA["t"].map({0: "placebo", 1: "drug"}))
    assert fit(labelled, treated="drug").value == pytest.approx(fit().value)
    assert fit(labelled, treated="placebo", control="drug").value == pytest.approx(-fit().value)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("learner", ["auto", "linear"])
def test_no_confounders_and_useless_ones(method, learner):
    plain = fit(confounders=[], method=method, learner=learner)
    assert plain.value == pytest.approx(plain.naive)
    assert plain.se == pytest.approx(np.hypot(*DATA.groupby("t")["y"].sem()), rel=0.15)
    padded = fit(
        DATA.assign(one=1, twin=DATA["z"]),
        confounders=["z", "g", "one", "twin"],
        method=method,
        learner=learner,
    )
    assert abs(padded.value - 2) < 4 * padded.se < 1


@pytest.mark.parametrize(
    "shape",
    [
        lambda a, b: a**2 - 1,
        lambda a, b: a * b,
        lambda a, b: 2 * np.sin(2 * a),
        lambda a, b: 2.0 * ((a > 0) ^ (b > 0)) - 1,
    ],
    ids=["square", "product", "wave", "xor"],
)
def test_the_default_removes_curved_confounding(shape):
    world = SCM(
        a=Normal(),
        b=Normal(),
        t=Coin(lambda a, b: 0.1 + 0.8 * expit(shape(a, b))),
        y=Normal(lambda t, a, b: t + 2 * shape(a, b)),
    )
    estimate = estimate_effect(world.sample(5000), "t", "y", graph=world.graph)
    assert abs(estimate.value - 1) < 4 * estimate.se < abs(estimate.naive - 1) / 2


@pytest.mark.parametrize(
    "options",
    [
        {"learner": RandomForestRegressor(20, min_samples_leaf=20)},
        {"learner": RandomForestClassifier(20, min_samples_leaf=20)},
        {
            "learner": LinearRegression(),
            "propensity_learner": LogisticRegression(),
            "bootstrap": 20,
        },
        {"learner": LinearRegression(), "method": "regression", "bootstrap": 20},
        {"learner": LogisticRegression(), "method": "ipw", "bootstrap": 20},
    ],
)
def test_scikit_learn_learners(options):
    estimate = fit(**options)
    assert abs(estimate.value - 2) < 4 * estimate.se < 0.6
    assert type(options["learner"]).__name__ in estimate.method
    assert estimate.refit(DATA).interval == estimate.interval
    assert not hasattr(options["learner"], "n_features_in_")


def test_seeds_and_refitting():
    state = np.random.get_state()[1].copy()  # noqa: NPY002
    first = fit(learner="auto", confounders=iter(["z", "g"]))
    assert first.refit(DATA).interval == first.interval != first.refit(DATA, seed=1).interval
    assert first.refit(DATA.assign(y=-DATA["y"])).value == pytest.approx(-first.value, abs=0.01)
    assert np.array_equal(state, np.random.get_state()[1])  # noqa: NPY002


def test_copies_of_a_row_add_nothing_when_clustered():
    copies = pd.concat([DATA.assign(person=range(1000))] * 4)
    assert fit(copies, cluster="person").se == pytest.approx(fit().se, rel=0.01)
    assert fit(copies).se == pytest.approx(fit().se / 2, rel=0.2)


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (DATA.assign(z=DATA["z"].mask(DATA.index == 17)), {}, r"'z' is missing .* \(17\)"),
        (DATA.assign(y=DATA["y"].mask(DATA.index == 3, np.inf)), {}, r"'y' is missing or infinite"),
        (DATA.assign(g=DATA["g"].mask(DATA.index == 5, " ")), {}, r"'g' is missing .* \(5\)"),
        (
            DATA.assign(z=DATA["z"].astype(str).mask(DATA.index == 5, "n/a")),
            {},
            "numbers as text, and 'n/a'",
        ),
        (DATA.assign(g=[f"id{i}" for i in range(1000)]), {}, "1,000 labels"),
        (DATA.assign(t=1), {}, "single arm"),
        (DATA.assign(t=DATA["t"] + 1), {}, "treated= and control="),
        (DATA.assign(t=DATA.index < 2), {}, "has 2 rows"),
        (DATA.assign(y=DATA["g"]), {}, "must be numbers"),
        (DATA.iloc[:0], {}, "no rows"),
        (DATA.to_numpy(), {}, "DataFrame"),
        (pd.concat([DATA, DATA["z"]], axis=1), {}, "2 columns named 'z'"),
        (DATA, {"outcome": "Y"}, "Did you mean 'y'"),
        (DATA, {"confounders": ["z", "y"]}, "named twice"),
        (DATA, {"confounders": None}, r"confounders=\[\]"),
        (DATA, {"treated": 2, "control": 0}, "Unknown t value 2"),
        (DATA, {"treated": 1, "control": 1}, "both 1"),
        (DATA, {"method": "ipww"}, "Did you mean 'ipw'"),
        (DATA, {"learner": "trees"}, "Unknown learner"),
        (DATA, {"target": "atc"}, "Unknown target"),
        (DATA, {"bootstrap": True}, "whole number"),
        (DATA, {"method": "matching", "bootstrap": 100}, "Abadie-Imbens"),
        (DATA, {"cluster": "g"}, "3 clusters"),
        (DATA, {"method": "ipw", "learner": LinearRegression()}, "classifier"),
        (DATA, {"method": "regression", "learner": LogisticRegression()}, "regressor"),
        (DATA, {"treatment": "z", "confounders": ["g"], "method": "ipw"}, "continuous"),
        (DATA, {"treatment": "z", "confounders": ["g"], "target": "att"}, "continuous"),
        (
            DATA,
            {"treatment": "z", "confounders": ["g"], "treated": 99, "control": 0},
            "within the data's range",
        ),
        (DATA, {"confounders": None, "mediators": ["g"], "method": "ipw"}, "frontdoor"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_by_name(data, options, cause):
    with pytest.raises(InputError, match=cause):
        fit(data, **options)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("learner", ["auto", "linear"])
def test_overlap_is_judged_for_the_estimand(method, learner):
    never_treated = DATA["g"] == "c"
    data = DATA.assign(
        t=DATA["t"].mask(never_treated, 0), y=DATA["y"] - 2 * DATA["t"] * never_treated
    )
    with pytest.raises(OverlapError, match="target='att'") as refusal:
        fit(data, method=method, learner=learner)
    assert refusal.value.rows == list(data.index[never_treated])
    on_treated = fit(data, method=method, learner=learner, target="att")
    assert abs(on_treated.value - 2) < 4 * on_treated.se
    with pytest.raises(OverlapError):
        fit(data.assign(t=1 - data["t"]), method=method, learner=learner, target="att")


@pytest.mark.parametrize("learner", ["auto", "linear"])
@pytest.mark.parametrize(
    "treatment", [DATA["z"] > 0, (DATA["t"] == 1) | (DATA["z"] > 0.7), 2 * DATA["z"]]
)
def test_a_treatment_fixed_by_a_number_is_refused(learner, treatment):
    with pytest.raises(OverlapError):
        fit(DATA.assign(t=treatment), learner=learner)


def test_rare_or_noisy_treatments_are_not_mistaken_for_no_overlap():
    rare = WORLD.do(t=Coin(0.005)).sample(20_000)
    assert fit(rare).value == pytest.approx(2, abs=0.4)
    for seed in range(100):
        assert fit(WORLD.sample(200, seed), bootstrap=20).rows == 200


def test_a_frontdoor_that_nobody_defies_is_refused():
    world = hint_world(uptake=(0, 1))
    with pytest.raises(OverlapError, match="sketch"):
        estimate_effect(world.sample(1000), "hint", "solved", graph=world.graph)


def test_a_frontdoor_within_strata_of_a_confounder_and_with_three_arms():
    world = SCM(
        u=Coin(),
        z=Coin(),
        t=Choice(
            [0, 1, 2],
            lambda u, z: np.array([[0.6, 0.2, 0.2], [0.3, 0.4, 0.3], [0.1, 0.2, 0.7]])[u + z],
        ),
        m=Coin(lambda t, z: 0.1 + 0.2 * t + 0.4 * z),
        y=Normal(lambda m, u, z: m * (1 + 2 * u) + 3 * u + z),
        hidden=["u"],
    )
    data = world.sample(20_000)
    for target in ("ate", "att"):
        estimate = estimate_effect(
            data, "t", "y", graph=world.graph, treated=2, control=0, target=target
        )
        assert (estimate.confounders, estimate.mediators) == (("z",), ("m",))
        assert abs(estimate.value - world.effect("t", "y", 2, 0, target)) < 4 * estimate.se < 0.15


@pytest.mark.parametrize("seed", range(3))
def test_the_att_runs_on_a_few_trainees_among_many_respondents(seed):
    trial, survey = (source.load_pandas().data for source in (nsw_mixtape, cps_mixtape))
    jobs = pd.concat([trial[trial["treat"] == 1], survey.sample(2500, random_state=0)])
    history = ["age", "educ", "black", "hisp", "marr", "nodegree", "re74", "re75"]
    on_trainees = estimate_effect(
        jobs, "treat", "re78", confounders=history, target="att", seed=seed
    )
    assert on_trainees.ci[0] < 1794 < on_trainees.ci[1]  # the experiment's answer
    with pytest.raises(OverlapError):
        on_trainees.refit(jobs, target="ate")


def test_waves_are_cosines_of_the_ranks_with_ties_averaged():
    column = pd.Series(np.random.default_rng(0).integers(40, size=300), dtype=float)
    waves = np.cos(np.pi * np.outer(column.rank(pct=True), range(1, 9)))
    design = curved_design(column.to_frame(), 10, constant=True)
    assert (design[:, 0] == 1).all()
    assert design[:, 3:] == pytest.approx((waves - waves.mean(0)) / waves.std(0))


def test_blocks_of_rows_and_batches_of_folds_leave_the_blend_as_it_is(monkeypatch):
    z, luck, noise = np.random.default_rng(0).normal(size=(3, 2000))
    data = pd.DataFrame({"z": z, "t": z + 2 * luck > 0, "y": z**2 + noise})
    whole = estimate_effect(data, "t", "y", confounders="z")
    monkeypatch.setattr("causalnb.foundations.linear._BLOCK_ROWS", 300)
    monkeypatch.setattr("causalnb.foundations.cross_fitting._BATCH_CELLS", 4000)
    assert whole.refit(data).interval == pytest.approx(whole.interval, abs=1e-4)


@pytest.mark.parametrize(("factor", "cause"), [(1e200, "too large"), (1j, "complex")])
def test_a_confounder_that_arithmetic_would_lose_is_refused(factor, cause):
    data = pd.DataFrame({"z": factor * np.arange(40), "t": np.arange(40) % 2, "y": np.arange(40)})
    with pytest.raises(InputError, match=cause):
        estimate_effect(data, "t", "y", confounders="z")


def test_balance_keeps_columns_whose_names_read_alike():
    a, b, t, y = np.random.default_rng(0).integers(2, size=(4, 200))
    data = pd.DataFrame({1: a, "1": b, "t": t, "y": y})
    fit = estimate_effect(data, "t", "y", confounders=[1, "1"], learner="linear")
    assert list(balance(fit).table.index) == ["1", "1"]
