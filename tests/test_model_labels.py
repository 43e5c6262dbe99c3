"""The design-based correction, and the estimators built on it."""

import pickle

import numpy as np
import pandas as pd
import pytest
from label_coverage import Setting, population
from scipy.stats import linregress
from sklearn.linear_model import LogisticRegression

from causalnb import (
    IdentificationError,
    InputError,
    OverlapError,
    corrected_effect,
    corrected_mean,
    corrected_regression,
    estimate_effect,
    refute,
)
from causalnb.text.guesses import _fold_fits

CONFOUNDERS = ["x", "z", "kind"]


def fit(setting, table=None, **changes):
    arguments = {"confounders": CONFOUNDERS, "target": setting.target, **setting.design} | changes
    return corrected_effect(setting.sample(0) if table is None else table, "t", "y", **arguments)


def test_the_mean_is_the_survey_regression_estimator():
    table = Setting(("y",), 400).sample(0)
    gold = table.dropna()
    line = linregress(gold["model_y"], gold["y"])
    result = corrected_mean(table["y"], table["model_y"])
    assert np.isclose(result.power, line.slope)
    assert np.isclose(result.value, line.intercept + line.slope * table["model_y"].mean())
    errors = gold["y"] - line.slope * gold["model_y"]
    variance = errors.var() / 400 + line.slope**2 * table["model_y"].var() / 3000
    assert np.isclose(result.se, np.sqrt(variance), rtol=0.05)
    alone = corrected_mean(table["y"], table["model_y"], power=0)
    assert np.isclose(alone.value, gold["y"].mean()) and np.isclose(alone.se, gold["y"].sem(), 0.01)


def test_unequal_chances_are_undone_and_the_power_is_the_best():
    table = Setting(("y",), 400, unequal=True).sample(0)
    gold, columns = table.dropna(), (table["y"], table["model_y"], table["chance"])
    error = np.average(gold["y"] - gold["model_y"], weights=1 / gold["chance"])
    assert np.isclose(corrected_mean(*columns, power=1).value, table["model_y"].mean() + error)
    others = [corrected_mean(*columns, power=power).se for power in np.linspace(-1, 2, 13)]
    assert corrected_mean(*columns).se < 1.01 * min(others)


def test_with_gold_everywhere_the_labels_are_ignored():
    values = np.random.default_rng(0).normal(size=200)
    result = corrected_mean(values, values[::-1])
    assert np.allclose(result.scores, values) and np.isclose(result.se, pd.Series(values).sem())


@pytest.mark.parametrize("unequal", [False, True])
@pytest.mark.parametrize("columns", ["t", "y", "z", "x", "kind", "z t y"])
def test_every_role_recovers_the_effect_more_precisely_than_the_gold_rows(columns, unequal):
    estimate = fit(Setting(tuple(columns.split()), 400, unequal=unequal))
    assert abs(estimate.value - 1) < 3.5 * estimate.se < estimate.naive - 1
    assert np.ptp(estimate.ci) < estimate.gold_alone.high - estimate.gold_alone.low


def test_an_experiment_with_gold_everywhere_is_a_difference_in_means():
    table = Setting(("y",), 3000).sample(0)
    estimate, plain = (
        fit(Setting(("y",), 3000), confounders=[]),
        estimate_effect(table, "t", "y", confounders=[], method="regression", bootstrap=500),
    )
    assert (
        np.isclose(estimate.naive, plain.value)
        and abs(estimate.value - plain.value) < 0.1 * plain.se
    )
    assert np.isclose(estimate.se, plain.se, rtol=0.1)


def test_the_effect_on_the_treated_with_a_labelled_treatment():
    everyone = population(np.random.default_rng(0), 100_000)
    setting = Setting(("t",), 1500, target="att")
    values = [fit(setting, setting.sample(seed)).value for seed in range(6)]
    truth = 1 + everyone["x"][everyone["t"] == 1].mean() / 2
    assert abs(np.mean(values) - truth) < 0.07 < truth - 1


def test_a_table_as_users_keep_it_gives_the_same_answer():
    setting = Setting(("t",), 300)
    table, clean = setting.sample(0), fit(setting)
    messy = table.assign(
        t=table["t"].map({1: "Yes", 0: "no "}).fillna(" "),
        model_t=table["model_t"].map({0: "curt", 1: "polite"}),
        z=table["z"].astype("boolean"),
    ).rename(columns={"x": "outcome", "kind": 0})
    messy.index = ["row"] * len(messy)
    before = messy.copy()
    found = fit(setting, messy, confounders=["outcome", "z", 0])
    assert np.allclose(found.interval, clean.interval) and messy.equals(before)
    assert found.refit(found.data).value == found.value
    nullable = fit(setting, table.convert_dtypes())
    assert np.allclose(nullable.interval, clean.interval) and "t = 1 against 0" in repr(clean)
    assert clean.plot().axes and "gold alone" in clean._repr_html_()


def test_named_arms_and_several_label_columns():
    setting = Setting(("kind",), 600)
    table = setting.sample(0).assign(doubt=np.linspace(0, 1, 3000))
    options = {"confounders": ["x", "z"], "predicted": {"kind": ["model_kind", "doubt"]}}
    one, other = (
        corrected_effect(table, "kind", "y", treated=a, control=b, **options)
        for a, b in ("ba", "ab")
    )
    assert abs(one.value - 1.08) < 3.5 * one.se  # 1 directly, and 0.08 by way of t
    assert abs(one.value + other.value) < 0.1 * one.se


@pytest.mark.parametrize(
    "columns, unequal", [("t", False), ("t", True), ("y", True), ("t z", True)]
)
def test_a_placebo_centres_on_zero_and_a_random_sample_passes(columns, unequal):
    estimate = fit(Setting(tuple(columns.split()), 300, unequal=unequal))
    values = estimate.trials.placebo.run(estimate, np.random.default_rng(0), 8)
    assert abs(values.mean()) < 4 * values.std(ddof=1) / np.sqrt(8) < 0.5
    assert estimate.trials.findings["gold sample"]().passed


@pytest.mark.parametrize("columns", ["t", "t y"])
def test_an_estimate_survives_pickling(columns):
    setting = Setting(tuple(columns.split()), 300)
    estimate = fit(setting, setting.sample(0).convert_dtypes(dtype_backend="pyarrow"))
    copy = pickle.loads(pickle.dumps(estimate))
    assert refute(copy, simulations=5).equals(refute(estimate, simulations=5))


def test_columns_in_different_orders_are_refused():
    table = Setting(("y",), 400, unequal=True).sample(0)
    with pytest.raises(InputError, match="different indexes"):
        corrected_mean(table["y"], table["model_y"], table["chance"].sort_values())


def test_regression_slopes_do_not_depend_on_a_columns_origin():
    table = Setting(("y",), 300).sample(0)
    near, far = (
        corrected_regression(d, "y", ["t", "x"], predicted={"y": "model_y"})
        for d in (table, table.assign(x=table["x"] + 1e9))
    )
    assert np.allclose(near[1:], far[1:], rtol=1e-5)


@pytest.mark.parametrize("rare, usual", [(1, 0), ("a", "b"), ("b", "a")])
def test_a_term_that_the_gold_rows_barely_show_is_refused(rare, usual):
    table = Setting(("y",), 300).sample(0)
    table["group"] = np.where(table["y"].notna().cumsum() < 3, rare, usual)
    with pytest.raises(InputError, match=r"Only 2 of .*'group"):
        corrected_regression(table, "y", ["t", "group"], predicted={"y": "model_y"})


def test_refute_passes_a_sound_analysis():
    table = refute(fit(Setting(("z",), 300, unequal=True)), simulations=20)
    assert table["passed"][["placebo", "random common cause", "subsets", "gold sample"]].all()


def test_a_sample_that_was_not_random_is_noticed():
    setting = Setting(("t",), 300, unequal=True)
    finding = fit(setting, chance=None).trials.findings["gold sample"]()
    assert not finding.passed and "'y'" in finding.verdict
    table = Setting(("t",), 300).sample(0)
    top = table.iloc[table["t"].isna().argsort(kind="stable")]
    assert (
        "place in the table"
        in fit(setting, top, chance=None).trials.findings["gold sample"]().verdict
    )


def test_regression_solves_the_corrected_normal_equations():
    setting = Setting(("t",), 400, unequal=True)
    table = setting.sample(0)
    found = corrected_regression(table, "y", ["t", "x", "kind"], **setting.design)
    assert list(found.index) == ["constant", "t", "x", "kind = b", "kind = c"]
    weights = (table["t"].notna() / table["chance"]).to_numpy()
    rest = [table["x"], table["kind"] == "b", table["kind"] == "c"]
    true, model = (
        np.column_stack([np.ones(3000), t, *rest]) for t in (table["t"].fillna(0), table["model_t"])
    )
    for term, row in enumerate(found.itertuples()):
        shares = np.append(weights / weights.mean(), row.power * (1 - weights / weights.mean()))
        design, outcome = np.vstack([true, model]), np.tile(table["y"], 2)
        solution = np.linalg.solve(design.T * shares @ design, design.T * shares @ outcome)
        assert np.isclose(row.value, solution[term])


def test_regression_with_gold_everywhere_is_least_squares():
    from statsmodels.formula.api import ols

    table = Setting(("y",), 3000).sample(0)
    found = corrected_regression(table, "y", ["t", "x"], predicted={"y": "model_y"})
    plain = ols("y ~ t + x", table).fit(cov_type="HC1")
    assert np.allclose(found["value"], plain.params) and np.allclose(found["se"], plain.bse, 0.01)


@pytest.mark.parametrize(
    "change, options, message",
    [
        (lambda d: d.head(500), {}, "needs at least 100"),
        (lambda d: d.assign(t=np.nan), {}, "Only 0 rows"),
        (lambda d: d.assign(t=d["t"] * (d.index < 150)), {}, "One arm of 't'"),
        (lambda d: d.assign(t=d["t"] + d["x"]), {}, "continuous"),
        (lambda d: d.assign(model_t=d["t"]), {}, "'model_t' is missing"),
        (lambda d: d.assign(y=d["y"].shift()), {}, "'y' is missing"),
        (lambda d: d, {"predicted": "model_t"}, "must map"),
        (lambda d: d, {"predicted": {"model_t": "t"}}, "must map"),
        (lambda d: d, {"predicted": {"t": "modelt"}}, "Did you mean 'model_t'"),
        (lambda d: d, {"predicted": {"t": "model_t", "z": "yes"}}, "not the others"),
        (lambda d: d.assign(p=10.0), {"chance": "p"}, "at most 1"),
        (lambda d: d.assign(p=0.1 * d["z"]), {"chance": "p"}, "above 0"),
        (lambda d: d.assign(p=0.5), {"chance": "p"}, "would draw about 1,500"),
        (lambda d: d.assign(p="some"), {"chance": "p"}, "must hold numbers"),
        (lambda d: d.to_dict(), {}, "DataFrame"),
    ],
)
def test_bad_tables_are_refused_by_name(change, options, message):
    setting = Setting(("t",), 300)
    with pytest.raises(InputError, match=message):
        fit(setting, change(setting.sample(0)), **options)


def test_other_refusals():
    setting = Setting(("y",), 300)
    table = setting.sample(0)
    with pytest.raises(IdentificationError):
        fit(setting, confounders=None)
    with pytest.raises(InputError, match="confounder needs at least 150"):
        fit(Setting(("z",), 120))
    with pytest.raises(OverlapError):
        fit(setting, table.assign(t=table["t"] | (table["kind"] == "c")))
    with pytest.raises(InputError, match="differ from the commonest"):
        fit(setting, table.assign(y=0 * table["y"]))
    with pytest.raises(InputError, match="differ from the commonest"):
        corrected_mean(0 * table["y"], table["model_y"])
    with pytest.raises(InputError, match="one value for each row"):
        corrected_mean(table["y"].dropna(), table["model_y"])
    with pytest.raises(InputError, match="power must be"):
        corrected_mean(table["y"], table["model_y"], power=np.nan)
    with pytest.raises(InputError, match="follow from the others"):
        corrected_regression(table.assign(u=1 - table["t"]), "y", ["t", "u"], **setting.design)


@pytest.mark.parametrize("name", ["t", "z"])
def test_no_overlap_is_refused_when_the_labelled_column_causes_it(name):
    everyone = population(np.random.default_rng(0))
    everyone["t"] |= everyone["z"]
    table = everyone.assign(
        model=everyone[name], **{name: everyone[name].where(everyone.index % 10 == 0)}
    )
    with pytest.raises(OverlapError):
        corrected_effect(table, "t", "y", confounders=CONFOUNDERS, predicted={name: "model"})


def test_a_gold_label_may_be_absent_in_any_way():
    values = np.random.default_rng(0).normal(size=400)
    absent = np.arange(400) >= 150
    for gold in (np.ma.array(values, mask=absent), np.where(absent, pd.NA, values)):
        assert corrected_mean(gold, values, power=0).value == pytest.approx(values[:150].mean())
    with np.errstate(all="ignore"), pytest.raises(InputError, match="too large"):
        corrected_mean(np.where(absent, np.nan, 1e200 * values), values)


def test_the_folds_two_class_fits_are_scikit_learn_s():
    random = np.random.default_rng(0)
    design, weights = random.normal(size=(200, 6)), random.integers(3, size=(5, 200)) / 2
    codes = 1 * (3 * design[:, 0] + random.logistic(size=200) > 1)
    for fit, each in zip(_fold_fits(design, codes, weights, 5.0), weights, strict=True):
        model = LogisticRegression(C=0.2, tol=1e-8).fit(design, codes, each)
        assert fit[1] - fit[0] == pytest.approx(np.append(model.intercept_, model.coef_), abs=1e-3)
