"""UpliftLearner against direct scikit-learn calculations; policy_value and qini against counting."""

import pickle
from functools import partial
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
import sklearn
from matplotlib import pyplot as plt
from scipy import sparse, stats
from scipy.special import expit
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, PredefinedSplit, cross_val_predict
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, PolynomialFeatures, StandardScaler
from sklearn.svm import LinearSVC

from causalnb import (
    IdentificationError,
    InputError,
    OverlapError,
    UpliftLearner,
    estimate_effect,
    policy_value,
    qini,
    refute,
)
from causalnb.foundations.base_learners import RidgeAndTrees, fit
from causalnb.foundations.uplift import qini_coefficient, qini_curve
from causalnb.foundations.uplift_features import Features
from causalnb.worlds.replies import reply_world, write_messages

METHODS = ["s", "t", "x", "r", "dr"]
COLUMNS = ["a", "b", "c"]


def table(rows=600, seed=0, randomised=False):
    random = np.random.default_rng(seed)
    a, b, c = random.normal(size=(3, rows))
    t = random.random(rows) < (0.5 if randomised else expit(0.8 * a))
    effect = 1 + a + 0.5 * b
    y = 2 * a + c + t * effect + random.normal(size=rows)
    return pd.DataFrame({"a": a, "b": b, "c": c, "t": t, "y": y, "effect": effect})


def fitted(data, method="t", learner=None, columns=COLUMNS, propensity=None, **options):
    options = {"propensity_learner": LogisticRegression(), "folds": 3} | options
    model = UpliftLearner(method, LinearRegression() if learner is None else learner, **options)
    return model.fit(data[columns], data["y"], treatment=data["t"], propensity=propensity)


def by_hand(method, base, last, x, t, y, folds, new, stated=None):
    def model(estimator, x, y, **weights):
        done = clone(estimator).fit(x, y, **weights)
        return (
            (lambda z: done.predict_proba(z)[:, 1]) if hasattr(done, "classes_") else done.predict
        )

    if method == "s":
        both = model(base, np.c_[x, t], y)
        return both(np.c_[new, np.ones(len(new))]) - both(np.c_[new, np.zeros(len(new))])
    if method in ("t", "x"):
        one, zero = model(base, x[t], y[t]), model(base, x[~t], y[~t])
        if method == "t":
            return one(new) - zero(new)
        e = stated or model(LogisticRegression(), x, t)(new)
        return e * model(last, x[~t], one(x[~t]) - y[~t])(new) + (1 - e) * model(
            last, x[t], y[t] - zero(x[t])
        )(new)
    e = (
        stated
        or cross_val_predict(
            LogisticRegression(), x, t, cv=PredefinedSplit(folds), method="predict_proba"
        )[:, 1]
    )
    m, one, zero = np.empty((3, len(y)))
    for own in (folds == fold for fold in set(folds)):
        for into, rows in [(m, ~own)] if method == "r" else [(one, ~own & t), (zero, ~own & ~t)]:
            into[own] = model(base, x[rows], y[rows])(x[own])
    if method == "r":
        return model(last, x, (y - m) / (t - e), sample_weight=(t - e) ** 2)(new)
    return model(last, x, one - zero + t * (y - one) / e - ~t * (y - zero) / (1 - e))(new)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "base",
    [
        LinearRegression(),
        Ridge(20),
        HistGradientBoostingRegressor(max_iter=5, max_depth=3),
        LogisticRegression(),
    ],
    ids=lambda base: type(base).__name__,
)
def test_predictions_equal_a_direct_calculation(method, base):
    data, new, last = table(), table(50, 1)[COLUMNS].to_numpy(), base
    if isinstance(base, LogisticRegression):
        data["y"], last = 1 * (data["y"] > 0), Ridge()
    model = fitted(data, method, base, effect_learner=None if last is base else last)
    x, t, y = (data[part].to_numpy() for part in (COLUMNS, "t", "y"))
    assert model.predict(new) == pytest.approx(
        by_hand(method, base, last, x, t, y, model.folds_, new), abs=1e-7
    )


@pytest.mark.parametrize("method", ["x", "r", "dr"])
def test_a_known_propensity_replaces_the_model(method):
    data = table(randomised=True)
    x, t, y = (data[part].to_numpy() for part in (COLUMNS, "t", "y"))
    for stated in (0.5, np.full(len(data), 0.5)):
        model = fitted(data, method, Ridge(50), propensity=stated)
        assert model.predict(x) == pytest.approx(
            by_hand(method, Ridge(50), Ridge(50), x, t, y, model.folds_, x, 0.5)
        )


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x + 1e9,
        lambda x: np.c_[x, x[:, 0]],
        lambda x: x * [1e7, 1, 1],
        lambda x: np.c_[x, np.full(len(x), 0.1)],
    ],
)
def test_the_linear_shortcut_gives_way_where_it_would_differ(change):
    data = table()
    x, y = change(data[COLUMNS].to_numpy()), data["y"].to_numpy()
    ours = fit(LinearRegression(), Features(numbers=x), y)(Features(numbers=x))
    assert ours == pytest.approx(LinearRegression().fit(x, y).predict(x))


@pytest.mark.parametrize("method", METHODS[1:])
def test_the_defaults_find_a_confounded_effect(method):
    data, new = table(2000), table(seed=1)
    model = UpliftLearner(method).fit(data[COLUMNS], data["y"], treatment=data["t"])
    assert np.sqrt(np.mean((model.predict(new) - new["effect"]) ** 2)) < 0.3 * new["effect"].std()


def test_the_default_base_learner_bends_to_signal_and_not_to_noise():
    random = np.random.default_rng(0)
    x, noise = random.normal(size=(2000, 10)), random.normal(size=2000)
    assert RidgeAndTrees().fit(x, noise).predict(x).std() < 0.15
    bent = np.abs(x[:, 0])
    assert (RidgeAndTrees().fit(x, bent + 0.3 * noise, 1 + bent).predict(x) - bent).std() < 0.2


def mixed(rows=600):
    data, random = table(rows), np.random.default_rng(1)
    data["label"] = random.choice(["red", "green", "blue"], rows)
    data["kind"] = pd.Categorical(random.choice([30, 10, 20], rows))
    data["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(900, size=rows), "D")
    data["flag"] = pd.array(random.random(rows) < 0.5, "boolean")
    data[7] = pd.array(random.integers(99, size=rows), "Int64")
    data["y"] += data["t"] * (data["label"] == "red")
    return data.set_axis([f"row {i // 2}" for i in range(rows)])


def test_columns_of_any_type_are_encoded_alike_for_one_row_and_for_all():
    data, columns = mixed(), ["a", "label", "kind", "day", "flag", 7]
    before = data.copy()
    model = fitted(data, columns=columns)
    x = pd.get_dummies(data[columns].assign(day=data["day"].map(pd.Timestamp.toordinal))).to_numpy(
        float
    )
    expected = by_hand(
        "t", LinearRegression(), None, x, data["t"].to_numpy(), data["y"].to_numpy(), None, x
    )
    assert model.predict(data[columns[::-1]]) == pytest.approx(expected, abs=1e-6)
    assert model.predict(data.iloc[[5]]) == pytest.approx(expected[[5]], abs=1e-6)
    scaled = make_pipeline(StandardScaler(), LinearRegression())
    assert fitted(data, learner=scaled, columns=columns).predict(data) == pytest.approx(
        expected, abs=1e-6
    )
    default = UpliftLearner().fit(data[columns], data["y"], treatment=data["t"])
    assert np.corrcoef(default.predict(data), expected)[0, 1] > 0.9
    pd.testing.assert_frame_equal(data, before)


@pytest.mark.parametrize("method", METHODS)
def test_a_pipeline_gets_the_columns_as_they_are(method):
    data = mixed()
    data.loc[data["c"] > 1.5, "b"] = np.nan
    prepare = make_column_transformer(
        (OneHotEncoder(), ["label"]), (SimpleImputer(strategy="constant"), ["a", "b"])
    )
    rest, columns = [PolynomialFeatures(), Ridge()], ["label", "a", "b", "day"]
    model = fitted(data, method, make_pipeline(prepare, *rest), columns)
    numbers = prepare.fit_transform(data[columns])
    plain = (
        clone(model)
        .set_params(learner=make_pipeline(*rest))
        .fit(numbers, data["y"], treatment=data["t"])
    )
    assert model.predict(data).std() > 0.5
    assert model.predict(data) == pytest.approx(plain.predict(numbers), abs=1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_a_classifier_learns_from_text_alone(method):
    log = reply_world().sample(800)
    texts, effect = write_messages(log), log["topic"] == "billing"
    model = UpliftLearner(
        method, make_pipeline(TfidfVectorizer(), LogisticRegression(C=10)), folds=2
    )
    model.fit(list(texts), effect * log["instant"], treatment=log["instant"])
    assert np.abs(model.predict(texts) - effect).mean() < 0.1


def test_a_pair_of_arms_is_chosen_from_several():
    data = table(900, randomised=True)
    data["arm"] = np.where(np.arange(900) % 3 == 0, "post", np.where(data["t"], "mail", "none"))
    model = UpliftLearner("dr", Ridge(), treated="mail", control="none")
    arguments = data[COLUMNS], data["y"]
    pair = fitted(data[data["arm"] != "post"], "dr", Ridge(), propensity=0.5, folds=5)
    assert model.fit(*arguments, treatment=data["arm"], propensity=0.5).predict(
        data
    ) == pytest.approx(pair.predict(data))
    with pytest.raises(InputError, match="among the two compared arms"):
        model.fit(*arguments, treatment=data["arm"], propensity=1 / 3)
    with pytest.raises(InputError, match="Say which two"):
        UpliftLearner().fit(*arguments, treatment=data["arm"])


def test_it_clones_pickles_repeats_and_leaves_the_global_state_alone():
    data, forest = table(200), RandomForestRegressor(3)
    state = np.random.get_state()[1].copy()  # noqa: NPY002
    for method in METHODS:
        model = fitted(data, method, forest)
        again = clone(model).fit(data[COLUMNS], data["y"], treatment=data["t"])
        assert (pickle.loads(pickle.dumps(again)).predict(data) == model.predict(data)).all()
    assert (fitted(data, "dr", forest, seed=1).predict(data) != model.predict(data)).any()
    assert forest.random_state is None and not hasattr(forest, "estimators_")
    assert (np.random.get_state()[1] == state).all()  # noqa: NPY002


def test_score_tracks_the_true_error_and_drives_a_search():
    data, new = table(randomised=True), table(4000, 1, randomised=True)
    model = fitted(data)
    actual = new["effect"].var() - np.mean((model.predict(new) - new["effect"]) ** 2)
    assert model.score(new, new["y"], treatment=new["t"], propensity=0.5) == pytest.approx(
        actual, abs=0.25
    )
    with sklearn.config_context(enable_metadata_routing=True):
        search = GridSearchCV(
            UpliftLearner(learner=make_pipeline(StandardScaler(), Ridge())),
            {"method": ["s", "r"]},
            cv=2,
            error_score="raise",
        )
        search.fit(data[COLUMNS], data["y"], treatment=data["t"], propensity=0.5)
    assert search.best_params_ == {"method": "r"}


def test_an_outcome_too_rare_for_every_fold_is_fitted():
    data = table().assign(y=np.arange(600) < 1)
    assert np.abs(fitted(data, "dr", LogisticRegression()).predict(data)).max() < 0.2


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("rule", ["a > 0", "abs(a) > 0.7", "t & (label != 'label 3')"])
def test_no_overlap_is_refused(method, rule):
    data = table(1000).assign(label=[f"label {i % 15}" for i in range(1000)])
    data["t"], columns = data.eval(rule), ["a", "b", "label"]
    with pytest.raises(OverlapError, match="extrapolate=True") as refusal:
        fitted(data, method, columns=columns, propensity_learner=None)
    assert refusal.value.rows and "att" not in str(refusal.value)
    assert np.isfinite(fitted(data, method, columns=columns, extrapolate=True).predict(data)).all()


def test_a_stated_propensity_does_not_excuse_a_lack_of_overlap():
    data = table().assign(t=lambda d: d["a"] > 0)
    with pytest.raises(OverlapError):
        fitted(data, "dr", propensity=0.5)
    with pytest.raises(OverlapError):
        policy_value(data, "t", "y", True, confounders=COLUMNS, propensity=0.5, learner="linear")


@pytest.mark.parametrize("rows, columns", [(40, 3), (300, 400), (6000, 50)])
def test_an_experiment_with_many_features_is_not_refused(rows, columns):
    for seed in range(3):
        random = np.random.default_rng(seed)
        x, t = random.lognormal(size=(rows, columns)), np.arange(rows) % 4 == 0
        assert UpliftLearner("t", Ridge()).fit(x, 2 * x[:, 0], treatment=t).predict(x).shape == (
            rows,
        )


@pytest.mark.parametrize(
    "options, message",
    [
        ({"method": "q"}, "Unknown method"),
        ({"learner": Ridge}, "scikit-learn estimator"),
        ({"learner": LogisticRegression()}, "numeric outcome"),
        ({"learner": LinearSVC()}, "predict_proba"),
        ({"propensity_learner": Ridge()}, "predict_proba"),
        ({"effect_learner": LogisticRegression()}, "must be a regressor"),
        ({"method": "r", "learner": KNeighborsRegressor()}, "sample_weight"),
        ({"learner": make_pipeline(TfidfVectorizer(), Ridge())}, "one column"),
        ({"folds": 1}, "folds"),
        ({"method": "dr", "folds": 500}, "too few"),
        ({"propensity": 1.5}, "between 0 and 1"),
        ({"propensity": "e"}, "each of the 600 rows"),
        ({"propensity": np.arange(600) / 600}, "0 or 1"),
        ({"columns": []}, "no features"),
        ({"columns": ["a", "a"]}, "named 'a'"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(InputError, match=message):
        fitted(table(), **options)


def test_bad_data_are_named():
    data = mixed().reset_index(drop=True)
    model, x, y, t = fitted(data, columns=["a", "label"]), data[COLUMNS], data["y"], data["t"]
    for call, message in [
        (lambda: model.predict(data.assign(label="pink")), "'pink'"),
        (lambda: model.predict(data.assign(a="high")), "'a' is not of the type"),
        (lambda: model.predict(data.assign(a=data["day"])), "'a' is not of the type"),
        (lambda: fitted(data.assign(b=1e200 * data["b"])), "'b' holds numbers beyond"),
        (lambda: fitted(data, columns=["a", "label", "y"]), "the outcome itself"),
        (lambda: model.predict(data[["a"]]), "lacks 'label'"),
        (lambda: model.predict(np.ones((4, 3))), "2 columns"),
        (lambda: fitted(data.assign(b=data["b"].where(t))), "'b' is missing"),
        (lambda: fitted(data.assign(t=data["a"])), "two arms"),
        (lambda: fitted(data.assign(t=1)), "single arm"),
        (lambda: clone(model).fit(x, y[1:], treatment=t), "one value for each"),
        (lambda: clone(model).fit(x, y[::-1], treatment=t), "different indexes"),
        (lambda: clone(model).fit(sparse.csr_array(x), y, treatment=t), "sparse"),
        (lambda: clone(model).fit(np.ones((600, 2, 2)), y, treatment=t), "rows, columns"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    with pytest.raises(NotFittedError):
        UpliftLearner().predict(x)


def test_the_curve_with_ties_is_the_mean_over_every_order():
    scores, ranking = np.array([3.0, -1, 2, 5, 0, 1]), np.array([2, 1, 1, 1, 0, 0])
    orders = [
        order for order in map(list, permutations(range(6))) if (np.diff(ranking[order]) <= 0).all()
    ]
    expected = np.append(0, np.mean([scores[order].cumsum() / 6 for order in orders], axis=0))
    shares = np.arange(7) / 6
    assert qini_curve(scores, ranking, shares) == pytest.approx(expected)
    assert qini_coefficient(scores, ranking) == pytest.approx(
        np.trapezoid(expected - shares * scores.mean(), shares)
    )


def test_in_an_experiment_a_policy_is_worth_the_difference_among_those_it_picks():
    data = table(randomised=True).assign(price=lambda d: d["c"] ** 2)
    picked = data[data["a"] > 0]
    difference = picked.groupby("t")["y"].mean().diff().iloc[1]
    found = policy_value(data, "t", "y", data["a"] > 0, cost="price", confounders=[])
    assert found.value == pytest.approx(
        len(picked) / len(data) * (difference - picked["price"].mean())
    )
    assert found.share == len(picked) / len(data)
    everyone = policy_value(data, "t", "y", True, propensity=0.5)
    welch = stats.ttest_ind(data["y"][data["t"]], data["y"][~data["t"]], equal_var=False)
    assert everyone.value / everyone.se == pytest.approx(welch.statistic, rel=0.05)


def test_policies_add_up_and_treating_everyone_is_the_average_effect():
    data, options = table(), {"confounders": COLUMNS, "learner": "linear"}
    effect = estimate_effect(data, "t", "y", method="aipw", bootstrap=20, **options).value
    value = partial(policy_value, data, "t", "y", **options)
    assert value(True, cost=0.25).value == pytest.approx(effect - 0.25)
    assert value(0.3).value == pytest.approx(0.3 * effect)
    assert value(data["a"] > 0, baseline=True).value == pytest.approx(-value(data["a"] <= 0).value)
    assert value(np.True_, baseline=True).interval == (0, 0, 0)


def test_a_confounded_log_gives_the_true_curve_where_counting_does_not():
    data = table(6000)
    data["t"] = np.random.default_rng(1).random(6000) < expit(0.8 * data["a"] * (data["b"] > 0))
    data["y"] = 3 * data["a"] + data["t"] * data["effect"] + data["c"]
    found = qini(data, "t", "y", "b", confounders=["a", "b"])
    # For a normal ranking the area is the effect's slope over twice the root of pi.
    area = 0.5 / (2 * np.sqrt(np.pi))
    assert abs(found.value - area) < 3 * found.se < abs(found.naive - area)
    shares = found.curve.index.to_numpy()
    gains = shares + 0.5 * stats.norm.pdf(stats.norm.ppf(shares))
    assert ((found.curve["band_low"] < gains) & (gains < found.curve["band_high"])).all()
    assert (found.curve["band_high"] > found.curve["high"]).all()


@pytest.mark.parametrize("ranking", ["a", "grade"])
def test_qini_s_errors_match_a_bootstrap_of_the_whole_analysis(ranking):
    data = table(1000, randomised=True).assign(grade=lambda d: np.sign(d["a"].round()))
    data["y"] = 4 * data["t"] * data["effect"]  # so that the luck of the ranks matters
    found, random = (
        qini(data, "t", "y", ranking, confounders=[], points=4),
        np.random.default_rng(0),
    )
    draws = [
        found.refit(data.iloc[random.integers(1000, size=1000)], extrapolate=True)
        for _ in range(150)
    ]
    assert found.se == pytest.approx(np.std([each.value for each in draws]), rel=0.2)
    spread = np.std([each.curve["gain"] for each in draws], axis=0)
    assert (found.curve["high"] - found.curve["gain"]).to_numpy() / 1.96 == pytest.approx(
        spread, rel=0.2
    )


def test_the_order_of_tied_rows_and_the_scale_of_a_ranking_do_not_matter():
    data = table(randomised=True).assign(grade=lambda d: d["a"].round().clip(-1, 1))
    found = qini(data, "t", "y", "grade", confounders=[])
    again = qini(
        data.sort_values("y").assign(grade=lambda d: np.exp(d["grade"])),
        "t",
        "y",
        "grade",
        confounders=[],
    )
    assert again.interval == pytest.approx(found.interval)
    assert found.refit(data.assign(grade=1)).value == 0 == found.refit(data, baseline="grade").value


@pytest.mark.parametrize(
    "estimator, options",
    [(policy_value, {"cost": 0.8}), (policy_value, {"cost": 0.8, "baseline": True}), (qini, {})],
)
def test_refute_accepts_them_and_the_placebo_centres_on_zero(estimator, options):
    model, new = fitted(table()), table(1000, 1)
    found = estimator(new, "t", "y", model, confounders=COLUMNS, learner="linear", **options)
    report = refute(pickle.loads(pickle.dumps(found)), simulations=20)
    assert report.loc[["placebo", "random common cause", "subsets", "balance"], "passed"].all()
    assert abs(report.loc["placebo", "estimate"]) < found.value / 3
    assert found.refit(found.data).value == found.value
    assert found.plot().axes and "<table" in found._repr_html_()
    plt.close("all")


def test_arrays_follow_their_rows_through_refute():
    data = mixed()
    found = policy_value(
        data,
        "t",
        "y",
        (data["a"] > 0).to_numpy(),
        cost=np.full(600, 0.5),
        propensity=expit(0.8 * data["a"]),
    )
    assert refute(found, simulations=20)["passed"].dropna().all() and "policy" not in data


def test_training_rows_are_refused_and_a_later_trial_of_the_same_people_is_not():
    data = table(1000, randomised=True)
    model = fitted(data.sample(500, random_state=0))
    for retyped in (data, data.convert_dtypes()):
        with pytest.raises(InputError, match="fitted on these rows"):
            qini(retyped, "t", "y", model, confounders=[])
    t = np.random.default_rng(1).random(1000) < 0.5
    later = data.assign(t=t, y=t * data["effect"])
    assert qini(later, "t", "y", model, confounders=[]).ci[0] > 0


def test_a_policy_needs_overlap_only_where_it_acts():
    data = table(1000).assign(group=lambda d: d["b"] > 0)
    data["t"] &= data["group"]
    options = {"confounders": ["a", "group"], "learner": "linear"}
    assert np.isfinite(policy_value(data, "t", "y", data["group"], **options).se)
    with pytest.raises(OverlapError):
        policy_value(data, "t", "y", True, **options)


@pytest.mark.parametrize(
    "estimator, rule, options, message",
    [
        (policy_value, "a", {}, "effects > cost"),
        (policy_value, 2, {}, "between 0 and 1"),
        (policy_value, "t", {}, "not known before"),
        (policy_value, np.arange(600) < 6, {"extrapolate": True}, "at least 5"),
        (policy_value, True, {"cost": np.nan}, "finite"),
        (policy_value, np.ones(5), {}, "each of the 600 rows"),
        (policy_value, len, {}, "Pass its result"),
        (policy_value, True, {"learner": "trees"}, "Unknown learner"),
        (qini, "label", {}, "must hold numbers"),
        (qini, "lable", {}, "Did you mean"),
        (qini, 7, {}, "ranks nobody"),
        (qini, "a", {"points": 1000}, "at most 100"),
    ],
)
def test_bad_rules_are_named(estimator, rule, options, message):
    with pytest.raises(InputError, match=message):
        estimator(mixed(), "t", "y", rule, confounders=[], **options)


def test_the_design_must_be_stated():
    with pytest.raises(IdentificationError, match="confounders"):
        qini(table(), "t", "y", "a")


@pytest.mark.parametrize("need", [0, 1])
def test_the_world_s_effects_are_those_of_an_intervention(need):
    world = reply_world(need)
    customers = world.sample(40000, reveal=True)
    gain = (
        world.do(instant=1).sample(40000)["satisfied"]
        - world.do(instant=0).sample(40000)["satisfied"]
    )
    thirds = pd.qcut(customers["effect"], 3, labels=False)
    assert (gain - customers["effect"]).groupby(thirds).mean().abs().max() < 0.01


@pytest.mark.parametrize("method", METHODS)
def test_a_step_that_works_in_place_does_not_disturb_the_other_models(method):
    data = mixed()
    in_place, copying = (
        fitted(data, method, make_pipeline(StandardScaler(copy=copy), Ridge()), ["a", "day"])
        for copy in (False, True)
    )
    assert in_place.predict(data) == pytest.approx(copying.predict(data))


def test_columns_named_by_numbers_are_picked_by_name():
    data = table().rename(columns={"a": 0, "b": 1, "c": 2})
    model = fitted(data, columns=[0, 1, 2])
    expected = fitted(table()).predict(table())
    assert model.predict(data[[2, 0, 1]]) == pytest.approx(expected)
    model.fit(data[[2, 0, 1]].to_numpy(), data["y"], treatment=data["t"])
    assert model.predict(data[[2, 0, 1]]) == pytest.approx(expected)
    with pytest.raises(InputError, match="without names"):
        qini(data, "t", "y", model, confounders=[])
    with pytest.raises(InputError, match="ranks nobody"):
        qini(data, "t", "y", np.int64(0), confounders=[])


def test_python_s_dates_are_days():
    data, columns = mixed(), ["a", "day"]
    dates = data.assign(day=data["day"].dt.date)
    assert fitted(dates, columns=columns).predict(dates[:9]) == pytest.approx(
        fitted(data, columns=columns).predict(data[:9])
    )


def test_a_series_of_other_rows_is_refused():
    data = table()
    train, test, model = data[:300], data[300:], UpliftLearner("t", Ridge())
    for call in [
        lambda: model.fit(test[COLUMNS], train["y"], treatment=test["t"]),
        lambda: model.fit(data[COLUMNS].to_numpy(), data["y"], treatment=data["t"][::-1]),
        lambda: qini(test, "t", "y", train["a"], confounders=[]),
        lambda: policy_value(test, "t", "y", data["a"][1:301] > 0, confounders=[]),
    ]:
        with pytest.raises(InputError, match="different indexes"):
            call()


def test_training_rows_are_recognised_under_repeated_labels_and_among_three_arms():
    data = mixed().assign(t=np.random.default_rng(2).integers(3, size=600))
    arms = {"treated": 1, "control": 0}
    with pytest.raises(InputError, match="fitted on these rows"):
        qini(data, "t", "y", fitted(data, **arms), confounders=[], **arms)


def test_a_model_of_the_opposite_contrast_is_refused():
    model = fitted(table(), treated=False)
    with pytest.raises(InputError, match="the control here"):
        policy_value(table(seed=1), "t", "y", model, confounders=[])


@pytest.mark.parametrize("method", METHODS)
def test_linear_by_name_is_least_squares_in_any_units(method):
    data = table(randomised=True)
    x, t, y = (data[part].to_numpy() for part in (COLUMNS, "t", "y"))
    for units in (1, [1e9, 1, 1e-3]):
        model = UpliftLearner(method, "linear").fit(x * units, y, treatment=t, propensity=0.5)
        line = LinearRegression()
        expected = by_hand(method, line, line, x, t, y, model.folds_, x, 0.5)
        assert model.predict(x * units) == pytest.approx(expected)


def test_linear_by_name_removes_confounding_and_sees_a_curved_gap():
    data, new, model = table(2000), table(seed=1), UpliftLearner(learner="linear")
    model.fit(data[COLUMNS], data["y"], treatment=data["t"])
    assert np.abs(model.predict(new) - new["effect"]).mean() < 0.2
    with pytest.raises(OverlapError):
        model.fit(data[COLUMNS], data["y"], treatment=data["a"].abs() > 0.7)
    with pytest.raises(InputError, match="40 terms"):
        model.fit(np.tile(data[["a"]][:100], 40), data["y"][:100], treatment=data["t"][:100])


@pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray, lambda x: x[:, ::2]])
def test_a_long_table_is_summed_in_blocks_however_it_is_stored(layout):
    data = table(30_000)
    x = layout(data[["a", "c", "b"]].to_numpy())
    t, y, base = data["t"].to_numpy(), data["y"].to_numpy() + 1e6, Ridge(100)
    model = UpliftLearner("r", base, propensity_learner=LogisticRegression(), folds=2)
    assert model.fit(x, y, treatment=t).predict(x[:9]) == pytest.approx(
        by_hand("r", base, base, x, t, y, model.folds_, x[:9])
    )


def test_a_code_that_one_arm_lacks_is_found_among_many_numbers():
    random = np.random.default_rng(0)
    x = np.c_[random.normal(size=(2000, 8)), random.integers(10, size=2000)]
    t = (random.random(2000) < 0.5) & (x[:, 8] != 4)
    with pytest.raises(OverlapError, match="a 8 that no treated row has"):
        UpliftLearner("t", "linear").fit(x, 2 * x[:, 0], treatment=t)
