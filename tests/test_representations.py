"""Invariance penalties, group weights and attribution, against independent calculations."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from torch.nn.functional import cross_entropy

from causalnb import (
    InputError,
    InvariantClassifier,
    OverlapError,
    fit_path,
    group_accuracy,
    group_weights,
    irm_penalty,
    occlusion_map,
    vrex_penalty,
)
from causalnb.worlds.studios import studio_world

PENALTIES = ["irm", "vrex"]


def batch(device="cpu"):
    rng = np.random.default_rng(0)
    parts = rng.normal(size=(60, 4)), rng.integers(4, size=60), rng.choice([0, 1, 3], 60)
    return [torch.tensor(part, device=device) for part in parts]


def by_definition(name, logits, labels, environments):
    scale = torch.ones((), dtype=logits.dtype, requires_grad=True)
    risks = [
        cross_entropy(scale * logits[environments == e], labels[environments == e])
        for e in environments.unique()
    ]
    if name == "vrex":
        return torch.stack(risks).var(correction=0)
    slopes = [torch.autograd.grad(risk, scale, create_graph=True)[0] for risk in risks]
    return torch.stack(slopes).square().mean()


@pytest.mark.parametrize(("name", "penalty"), [("irm", irm_penalty), ("vrex", vrex_penalty)])
def test_a_penalty_and_its_gradient_match_the_definition(name, penalty):
    logits, labels, environments = batch()  # environment 2 is absent
    logits.requires_grad_()
    expected = by_definition(name, logits, labels, environments)
    for value in (penalty(logits, labels, environments), penalty(logits, labels, environments, 6)):
        assert torch.allclose(value, expected)
        gradients = [
            torch.autograd.grad(v, logits, retain_graph=True)[0] for v in (value, expected)
        ]
        assert torch.allclose(*gradients)
    stacked = penalty(torch.stack([logits, 0 * logits]), labels, environments)
    assert np.allclose(stacked.detach(), [expected.item(), 0])
    with torch.autocast("cpu", torch.bfloat16):
        rounded = logits.detach().bfloat16()
        low = penalty(rounded, labels, environments)
    assert np.isclose(low, by_definition(name, rounded.double(), labels, environments).item(), 1e-4)


@pytest.mark.parametrize("penalty", [irm_penalty, vrex_penalty])
def test_a_class_that_is_ruled_out_changes_nothing(penalty):
    logits, *rest = batch()
    masked = torch.nn.functional.pad(logits, (0, 1), value=-torch.inf).requires_grad_()
    assert torch.allclose(value := penalty(masked, *rest), penalty(logits, *rest))
    assert torch.autograd.grad(value, masked)[0].isfinite().all()


def exact_studios(habits=(0.95, 0.85)):
    """The toy and backdrop as +1 or -1, in exactly the world's proportions."""
    tables = []
    for number, habit in enumerate(habits):
        chances = studio_world(habit).distribution("animal", "country", "place")
        rows = chances.index.repeat((200 * chances).round().astype(int))
        tables.append(rows.to_frame(index=False).assign(studio=f"studio {number}"))
    table = pd.concat(tables)
    clues = np.c_[table["animal"], table["place"] == "meadow"]
    return 2.0 * clues - 1, table["country"].to_numpy(), table["studio"]


X, y, studios = exact_studios()


@pytest.mark.parametrize("penalty", PENALTIES)
def test_the_path_runs_from_bayes_s_rule_to_the_invariant_predictor(penalty):
    path = fit_path(InvariantClassifier(penalty, weight_decay=0), X, y, studios, strengths=[0, 1e4])
    plain, invariant = (np.diff(model.coef_, axis=0)[0] for model in path)
    assert np.allclose(plain, logit([0.8, 0.9]), atol=0.01)
    assert np.allclose(invariant, [logit(0.8), 0], atol=0.1)
    assert [model.score(*exact_studios([0.1])[:2]) for model in path] == pytest.approx([0.1, 0.8])


@pytest.mark.parametrize("penalty", PENALTIES)
def test_it_reaches_the_minimum_of_the_stated_objective(penalty):
    numbers = torch.tensor(pd.factorize(studios)[0])

    def objective(ab):
        logits, labels = torch.tensor(np.outer(X @ ab, [-0.5, 0.5])), torch.tensor(y)
        risk = cross_entropy(logits, labels) + 30 * by_definition(penalty, logits, labels, numbers)
        return risk.item() + 0.01 / 2 * X.var(0).sum() * ab @ ab / 2

    expected = minimize(objective, [1.0, 1.0]).x
    model = InvariantClassifier(penalty, strength=30, weight_decay=0.01).fit(X, y, studios)
    assert np.allclose(np.diff(model.coef_, axis=0), expected, atol=0.01)


@pytest.mark.parametrize(("class_mix", "extra"), [("sampled", y == 1), ("caused", X[:, 0] > 0)])
def test_unequal_class_mixes_are_refused_until_their_cause_is_given(class_mix, extra):
    third = np.repeat(range(200, 400), 1 + 3 * extra[200:])  # the second studio, with extra rows
    rows = np.r_[:400, third]
    data = X[rows], y[rows], [*studios, *["third"] * len(third)]
    with pytest.raises(InputError, match="mixes of classes.*% of 'third'"):
        InvariantClassifier().fit(*data)
    model = InvariantClassifier(strength=1e4, weight_decay=0, class_mix=class_mix).fit(*data)
    assert np.allclose(np.diff(model.coef_, axis=0), [logit(0.8), 0], atol=0.2)


def classes(rows, width):
    rng, labels = np.random.default_rng(0), np.arange(rows) % 3
    return 0.5 * rng.normal(size=(3, width))[labels] + rng.normal(size=(rows, width)), labels


@pytest.mark.parametrize(("rows", "width"), [(300, 10), (30, 80)])
def test_at_no_strength_it_is_logistic_regression_at_any_scale(rows, width):
    features, labels = classes(rows, width)
    peer = LogisticRegression(C=1 / (1e-3 * rows * features.var(0).sum()), tol=1e-8)
    expected = peer.fit(features, labels).predict_proba(features[::-1] / 2)
    for scale in (1e-6, 1, 1e6):
        ours = InvariantClassifier(strength=0, components=None).fit(scale * features, labels)
        assert np.allclose(ours.predict_proba(scale * features[::-1] / 2), expected, atol=0.01)


def test_a_path_equals_separate_fits_and_leaves_its_classifier_alone():
    (features, labels), sources = classes(300, 10), np.arange(300) // 100
    classifier, state = InvariantClassifier("irm", steps=100), torch.get_rng_state()
    path = fit_path(
        classifier, features, labels, sources, strengths=[0.5, 20], weight_decays=[1e-3, 0.1]
    )
    assert not hasattr(classifier, "coef_") and torch.equal(state, torch.get_rng_state())
    for model in path[1:3]:
        alone = InvariantClassifier(**model.get_params()).fit(features, labels, sources)
        assert np.allclose(alone.coef_, model.coef_, atol=1e-3)


def test_tables_tensors_text_labels_pipelines_and_constant_columns():
    table, names = pd.DataFrame(X, columns=["toy", "backdrop"]), np.array(["town", "country"])[y]
    model = InvariantClassifier().fit(table.assign(same=3.0), names, studios)
    expected = np.where(X[:, 0] > 0, "country", "town")
    assert (pickle.loads(pickle.dumps(model)).predict(table.assign(same=3.0)) == expected).all()
    with torch.no_grad():
        from_tensors = InvariantClassifier().fit(torch.tensor(X), torch.tensor(y), list(studios))
    assert (from_tensors.predict(torch.tensor(X)) == (X[:, 0] > 0)).all()
    pipeline = make_pipeline(StandardScaler(), InvariantClassifier())
    pipeline.fit(X, names, invariantclassifier__environments=studios)
    assert (pipeline.predict(X) == expected).all()
    blank = InvariantClassifier(strength=0).fit(np.ones((4, 2)), [0, 1, 1, 1])
    assert np.allclose(blank.predict_proba(np.ones((1, 2))), [0.25, 0.75], atol=1e-3)


def test_it_fits_inside_the_block_that_ran_a_backbone():
    features, labels = classes(300, 10)
    model = InvariantClassifier(steps=20, device="cpu")
    expected = model.fit(features, labels, np.arange(300) // 150).coef_
    with torch.inference_mode(), torch.autocast("cpu"):
        model.fit(torch.tensor(features), labels, np.arange(300) // 150)
    assert np.allclose(model.coef_, expected, atol=1e-6)


def test_it_is_a_scikit_learn_estimator():
    check_estimator(InvariantClassifier(strength=0, steps=20), on_skip=None)


def test_group_weights_give_the_intervened_world():
    weights = group_weights(y, X[:, 1])
    fitted = LogisticRegression(C=1e9, tol=1e-8).fit(X, y, weights)
    assert np.allclose(expit(fitted.coef_), [0.8, 0.5], atol=1e-3)
    rng = np.random.default_rng(0)
    labels, places = rng.choice(list("abbc"), 500), rng.choice([5, 7, 7, 7], 500)
    weighted = pd.crosstab(labels, places, group_weights(labels, places), aggfunc="sum") / 500
    shares = [
        pd.Series(part).value_counts(normalize=True).sort_index() for part in (labels, places)
    ]
    assert np.allclose(weighted, np.outer(*shares))


def test_an_empty_group_is_named():
    with pytest.raises(OverlapError, match=r"\('duck', 'street'\)"):
        group_weights(["duck", "duck", "car", "car"], ["pond", "pond", "pond", "street"])
    with pytest.raises(OverlapError, match="400 contexts"):
        group_weights(y, np.arange(400))


def test_group_accuracy_goes_by_position():
    labels = pd.Series(list("aaab"), index=[3, 2, 1, 0])
    table = group_accuracy(labels, pd.Series(list("abab")), [1, 1, 2, 1])
    assert table["accuracy"].to_dict() == {("a", 1): 0.5, ("a", 2): 1, ("b", 1): 1}
    assert table["examples"].tolist() == [2, 1, 1]


def test_occlusion_of_a_linear_score_gives_each_pixel_s_term():
    rng = np.random.default_rng(0)
    image, other = rng.integers(256, size=(2, 17, 20, 3), dtype=np.uint8)
    weights, before = rng.normal(size=(2, 17, 20, 3)), image.copy()

    def score(images):
        return np.einsum("nhwc,khwc->nk", images, weights)

    terms = (weights * (image.astype(float) - other)).sum(-1)
    assert np.allclose(occlusion_map(score, image, patch=1, baseline=other), terms)
    corner = occlusion_map(lambda images: score(images)[:, 0], image, patch=9)[-1, -1]
    assert np.isclose(corner, (weights[0] * (image - 128.0))[-9:, -9:].sum())
    assert (image == before).all()


PICTURE = np.zeros((8, 8, 3), np.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: InvariantClassifier().fit(X, y), "environments="),
        (lambda: InvariantClassifier().fit(X, y, 0 * y), "two or more environments"),
        (lambda: InvariantClassifier().fit(X, y, np.arange(400)), "smallest has 1"),
        (lambda: InvariantClassifier().fit(X, y, np.arange(400) % 20), "measures noise"),
        (lambda: InvariantClassifier(class_mix="sample").fit(X, y, studios), "'sampled'"),
        (lambda: vrex_penalty(*batch()[:2], batch()[2] * 10**9), "limit"),
        (lambda: occlusion_map(np.sum, np.zeros((600, 600, 3), np.uint8), patch=1), "limit"),
        (lambda: InvariantClassifier().fit(X, y, y), "only one class"),
        (lambda: InvariantClassifier().fit(X, y, studios[1:]), "each of the 400"),
        (lambda: InvariantClassifier().fit(X, y, [None, *studios[1:]]), "no value in rows 0"),
        (lambda: InvariantClassifier().fit(X + np.inf, y, studios), "infinity"),
        (lambda: InvariantClassifier().fit(X, 0 * y, studios), "one class"),
        (lambda: InvariantClassifier("V-REx").fit(X, y, studios), "Did you mean 'vrex'"),
        (lambda: InvariantClassifier(strength=-1).fit(X, y, studios), "strength must"),
        (lambda: InvariantClassifier(components=0).fit(X, y, studios), "components must"),
        (lambda: fit_path(InvariantClassifier(), X, y, studios, strengths=[]), "at least one"),
        (lambda: group_accuracy(y.astype(str), y, studios), "string and number"),
        (lambda: group_accuracy(y, expit(X[:, 0]), studios), "continuous"),
        (lambda: irm_penalty(batch()[0][:, :1], *batch()[1:]), "For one logit"),
        (lambda: irm_penalty(batch()[0][:, :2], *batch()[1:]), "labels must be numbered"),
        (lambda: vrex_penalty(*batch(), 3), "from 0 to 2"),
        (lambda: vrex_penalty(*batch()[:2], batch()[2][1:]), "each of the 60"),
        (lambda: vrex_penalty(*batch()[:2], batch()[2] / 1), "whole numbers"),
        (lambda: occlusion_map(np.sum, PICTURE), "one row for each"),
        (lambda: occlusion_map(np.sum, PICTURE, patch=9), "does not fit"),
        (lambda: occlusion_map(np.sum, PICTURE, baseline=PICTURE[:5]), "8 by 8"),
        (lambda: studio_world(1.5), "habit must"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "penalty"), [("irm", irm_penalty), ("vrex", vrex_penalty)])
def test_cuda_agrees_with_the_cpu(name, penalty):
    assert torch.allclose(penalty(*batch("cuda"), 4).cpu(), penalty(*batch()))
    assert torch.allclose(penalty(batch("cuda")[0], *batch()[1:]).cpu(), penalty(*batch()))
    fits = [
        InvariantClassifier(name, strength=30, device=device)
        .fit(torch.tensor(X, device=device), y, studios)
        .predict_proba(X)
        for device in ("cpu", "cuda")
    ]
    assert np.allclose(*fits, atol=1e-2)
