"""Interventional few-shot learning, against loops, scikit-learn and its own identities."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from few_shot_loops import loop_over_episodes, merged, prepare
from scipy.special import softmax
from scipy.stats import chisquare
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import NearestCentroid
from sklearn.preprocessing import normalize
from sklearn.utils.estimator_checks import check_estimator

from causalnb import (
    BaseClasses,
    IFSLClassifier,
    InputError,
    query_hardness,
    sample_episodes,
    score_episodes,
)
from causalnb.vision.episodes import Episodes
from causalnb.vision.few_shot import class_context, feature_strata, hardness, merge_heads

HEADS, MERGES = ["linear", "cosine", "centroid"], ["geometric", "arithmetic"]


def clusters(classes, rows, width=64, seed=0):
    rng, labels = np.random.default_rng(seed), np.tile(np.arange(classes), rows)
    features = 0.7 * rng.normal(size=(classes, width))[labels] + rng.normal(
        size=(len(labels), width)
    )
    return features.clip(0).astype(np.float32), labels


X, y = clusters(8, 25)


@pytest.fixture(scope="module")
def base():
    return BaseClasses.from_features(*clusters(12, 20, seed=1), device="cpu")


@pytest.mark.parametrize("adjustment", ["none", "feature", "class", "combined"])
@pytest.mark.parametrize("merge", MERGES)
@pytest.mark.parametrize("head", HEADS)
def test_batched_episodes_equal_a_loop_with_autograd(base, head, merge, adjustment):
    episodes = sample_episodes(y, shots=3, episodes=2)
    classifier = IFSLClassifier(
        base, adjustment=adjustment, head=head, merge=merge, blocks=8, steps=30
    )
    expected = loop_over_episodes(prepare(X, base, adjustment), episodes, head, merge, steps=30)
    assert np.allclose(score_episodes(classifier, X, episodes).probabilities, expected, atol=1e-4)


@pytest.mark.parametrize("head", HEADS)
def test_a_support_longer_than_its_width_gives_the_same_answer(base, head):
    episodes = sample_episodes(y, shots=10, episodes=2)
    classifier = IFSLClassifier(base, adjustment="feature", head=head, blocks=8, steps=30)
    expected = loop_over_episodes(prepare(X, base, "feature"), episodes, head, steps=30)
    assert np.allclose(score_episodes(classifier, X, episodes).probabilities, expected, atol=1e-4)


def test_every_slice_of_episodes_matches_fit_and_predict():
    wide, labels = clusters(6, 20, width=2048)
    episodes, classifier = sample_episodes(labels, episodes=120), IFSLClassifier(steps=10)
    scores = score_episodes(classifier, wide, episodes)
    assert not hasattr(classifier, "heads_")
    for number in (0, 60, 119):
        classifier.fit(wide[episodes.support[number].ravel()], range(5))
        alone = classifier.predict_proba(wide[episodes.query[number].ravel()])
        assert np.allclose(scores.probabilities[number].reshape(-1, 5), alone, atol=1e-5)
        assert scores.by_episode[number] == np.mean(alone.argmax(1) == np.repeat(range(5), 15))


@pytest.mark.filterwarnings("ignore:self.within_class_std_dev_")
def test_one_block_without_context_is_the_plain_classifier():
    unit, support = normalize(X), np.r_[:20, 24, 32]  # classes of unequal size
    with_bias = np.c_[unit, np.ones(len(X))]
    plain = LogisticRegression(C=100 / 22, fit_intercept=False, class_weight="balanced", tol=1e-8)
    expected = plain.fit(with_bias[support], y[support]).predict_proba(with_bias)
    for settings in [{"blocks": 1}, {"adjustment": "none"}]:
        ours = IFSLClassifier(**settings).fit(X[support], y[support])
        assert np.allclose(ours.predict_proba(X), expected, atol=1e-3)
    centroids = IFSLClassifier(head="centroid", blocks=1).fit(X[support], y[support])
    assert (
        centroids.predict(X) == NearestCentroid().fit(unit[support], y[support]).predict(unit)
    ).all()


def test_the_merges():
    logits = torch.tensor(np.random.default_rng(0).normal(size=(8, 30, 5)))
    arithmetic, geometric = (merged(logits, merge).exp() for merge in ("arithmetic", "geometric"))
    assert np.allclose(arithmetic.sum(1), 1) and (geometric.sum(1) < 1).all()
    assert np.allclose(merge_heads(logits.transpose(0, 1), "arithmetic"), arithmetic)
    assert np.allclose(merge_heads(logits.transpose(0, 1)), geometric / geometric.sum(1, True))


def test_linear_heads_collapse_to_one_linear_classifier():
    classifier = IFSLClassifier(blocks=4, device="cpu").fit(X[:16], y[:16])
    weight, bias = (part[:, 0] for part in classifier.heads_)
    blocks = feature_strata(torch.tensor(X), torch.zeros(64), 4).flatten(1)
    logits = blocks @ torch.cat(list(weight), 1).T / 4 + bias.mean(0)
    assert np.allclose(classifier.predict_proba(X), logits.softmax(1), atol=1e-5)


def test_the_context_of_certain_and_undecided_classifiers(base):
    means = torch.tensor(base.means)
    assert torch.allclose(class_context(100 * torch.eye(12), means), means)
    undecided = class_context(torch.arange(3.0)[:, None].expand(3, 12), means)
    assert torch.allclose(undecided, means.mean(0).expand(3, -1))


def test_hardness(base):
    episodes = sample_episodes(y, shots=2, episodes=20)
    values = query_hardness(base, X, episodes)
    assert np.abs(values - np.log(4)).max() <= 1
    r = (X @ base.weight.T + base.bias).clip(0)
    cosines = normalize(r[episodes.support[7]].mean(1)) @ normalize(r[episodes.query[7, 3]]).T
    own = softmax(cosines, 0)[3]
    assert np.allclose(values[7, 3], np.log((1 - own) / own), atol=1e-5)
    assert np.allclose(hardness(torch.ones(5, 1, 3), torch.ones(5, 2, 3)), np.log(4))
    apart = torch.eye(5)[:, None]
    assert np.allclose(hardness(apart, apart), np.log(4) - 1)


def test_base_classes():
    names = np.array(list("hgfedcba"))[y]
    fitted = BaseClasses.from_features(pd.DataFrame(1000 * X), names)
    assert np.allclose(fitted.means, pd.DataFrame(normalize(X)).groupby(names).mean(), atol=1e-6)
    assert (fitted.logits(torch.tensor(1000 * X)).argmax(1).numpy() == 7 - y).mean() > 0.95
    layer = torch.nn.Linear(64, 8, bias=False)
    given = BaseClasses.from_features(torch.tensor(X), torch.tensor(y), layer)
    assert torch.allclose(given.logits(torch.tensor(X)), layer(torch.tensor(X)), atol=1e-5)
    assert not np.shares_memory(given.weight, layer.weight.detach().numpy())


def test_episodes_draw_distinct_rows_of_distinct_classes():
    episodes = sample_episodes(pd.Series(y.astype(str), index=y), shots=5, episodes=400, seed=3)
    rows = np.concatenate([episodes.support, episodes.query], 2)
    assert rows.shape == (400, 5, 20) and (y[rows] == y[rows[..., :1]]).all()
    assert all(len(set(one.flat)) == 100 and len(set(y[one[:, 0]])) == 5 for one in rows)
    assert np.abs(np.bincount(y[rows[:, 0, 0]]) - 50).max() < 25 and len(set(rows.flat)) == 200
    assert (sample_episodes(y, shots=5, episodes=400, seed=3).query == episodes.query).all()
    apart = sample_episodes(y, episodes=50, query_pool=np.arange(200) >= 40)
    assert apart.support.max() < 40 <= apart.query.min()
    assert (y[apart.query] == y[apart.support]).all()


def test_differences_are_paired(base):
    episodes = sample_episodes(y, episodes=200)
    first, second = (
        score_episodes(IFSLClassifier(b, head="centroid"), X, episodes) for b in (base, None)
    )
    gaps, gain = first.by_episode - second.by_episode, first.minus(second)
    assert np.isclose(gain.value, first.accuracy.value - second.accuracy.value)
    assert np.isclose(gain.high - gain.value, 1.972 * gaps.std(ddof=1) / 200**0.5, rtol=1e-3)
    with pytest.raises(InputError, match="same episodes"):
        first.minus(score_episodes(IFSLClassifier(), X, sample_episodes(y, episodes=2)))


@pytest.mark.parametrize("head", HEADS)
def test_odd_widths_empty_rows_and_text_labels(head):
    features, labels = clusters(30, 4, width=67)
    features[-1] = 0
    names, before = labels.astype(str), features.copy()
    base = BaseClasses.from_features(*clusters(3, 9, width=67, seed=2))
    classifier = IFSLClassifier(base, head=head, blocks=8).fit(features[:30], list(names[:30]))
    assert np.allclose(classifier.predict_proba(features).sum(1), 1)
    assert (pickle.loads(pickle.dumps(classifier)).predict(features[:30]) == names[:30]).all()
    assert (features == before).all()


def test_settings_changed_after_fitting_wait_for_the_next_fit(base):
    classifier = IFSLClassifier(base).fit(X[:16], y[:16])
    expected = classifier.predict_proba(X)
    classifier.set_params(base=None, head="cosine", merge="arithmetic")
    assert (classifier.predict_proba(X) == expected).all()


@pytest.mark.parametrize(
    ("names", "dtype"),
    [
        ([False, True], "boolean"),
        ([2**60, 2**60 + 1], "Int64"),
        ([3, 7], object),
        (["a", "b"], "category"),
    ],
)
def test_pandas_labels_come_back_as_they_were_given(names, dtype):
    answers = IFSLClassifier().fit(X[:2], pd.Series(names, dtype=dtype)).predict(X[:2]).tolist()
    assert answers == names and type(answers[0]) is type(names[0])


def test_a_caller_s_autocast_changes_nothing():
    episodes = sample_episodes(y, episodes=3)

    def results():
        base = BaseClasses.from_features(*clusters(4, 9, seed=1), device="cpu")
        classifier = IFSLClassifier(base, steps=10, device="cpu")
        return np.r_[
            classifier.fit(X[:16], y[:16]).predict_proba(X).ravel(),
            score_episodes(classifier, X, episodes).probabilities.ravel(),
            query_hardness(base, X, episodes).ravel(),
        ]

    with torch.autocast("cpu"):
        inside = results()
        assert torch.is_autocast_enabled("cpu")
    assert np.allclose(inside, results(), atol=1e-6)


def test_it_is_a_scikit_learn_estimator():
    check_estimator(IFSLClassifier(steps=20), on_skip=None)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: IFSLClassifier(adjustment="class").fit(X, y), "needs base"),
        (lambda: IFSLClassifier(head="cosin").fit(X, y), "Did you mean 'cosine'"),
        (lambda: IFSLClassifier(merge="mean").fit(X, y), "Unknown merge"),
        (lambda: IFSLClassifier(scale=0).fit(X, y), "scale must"),
        (lambda: IFSLClassifier(blocks=65).fit(X, y), "65 blocks"),
        (lambda: IFSLClassifier(X).fit(X, y), "base must"),
        (lambda: IFSLClassifier().fit(X * np.nan, y), "NaN"),
        (lambda: IFSLClassifier().fit(X, 0 * y), "one class"),
        (lambda: IFSLClassifier().fit(X[:3], ["a", np.nan, "b"]), "no value in rows 1"),
        (lambda: IFSLClassifier(BaseClasses.from_features(X[:, :9], y)).fit(X, y), "same backbone"),
        (lambda: BaseClasses.from_features(X, y[1:]), "each of the 200"),
        (lambda: BaseClasses.from_features(X, y, torch.nn.Linear(64, 1000)), r"\[1000, 64\]"),
        (lambda: sample_episodes(y, ways=9), "labels hold 8"),
        (lambda: sample_episodes(y, shots=11), "Too few rows of 0, 1"),
        (lambda: sample_episodes(["a", np.nan]), "no value in rows 1"),
        (lambda: sample_episodes(y, query_pool=[1, 2]), "True or False"),
        (lambda: Episodes(np.zeros((2, 5, 1)), np.zeros((2, 5, 1))), "row numbers"),
        (lambda: score_episodes(IFSLClassifier(), X[:50], sample_episodes(y)), "have 50"),
        (lambda: score_episodes(IFSLClassifier(), X, sample_episodes(y[:160])), "160 labels"),
        (lambda: score_episodes(NearestCentroid(), X, sample_episodes(y)), "IFSLClassifier"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.gpu
@pytest.mark.parametrize("head", HEADS)
def test_cuda_agrees_with_the_cpu(head):
    episodes, answers = sample_episodes(y, shots=5, episodes=20), []
    for device in ("cpu", "cuda"):
        features = torch.tensor(X, device=device)
        base = BaseClasses.from_features(*clusters(12, 20, seed=1), device=device)
        classifier = IFSLClassifier(base, head=head, device=device)
        batched = score_episodes(classifier, features, episodes).probabilities
        alone = classifier.fit(features[:16], y[:16]).predict_proba(features)
        answers.append(np.r_[batched.ravel(), alone.ravel()])
    assert np.allclose(*answers, atol=1e-3)


def test_the_base_classifier_is_a_converged_logistic_regression():
    rows, labels = (part[:300] for part in load_digits(return_X_y=True))
    scaled = (rows - rows.mean(0)) / rows.var(0).sum() ** 0.5
    best = LogisticRegression(C=1e4 / 300, class_weight="balanced", tol=1e-7, max_iter=999)
    logits = BaseClasses.from_features(rows, labels).logits(torch.tensor(rows))
    assert (
        np.abs(logits.softmax(1).numpy() - best.fit(scaled, labels).predict_proba(scaled)).max()
        < 0.03
    )


def test_every_order_of_a_class_s_rows_is_as_likely():
    episodes = sample_episodes([0] * 4 + [1] * 3, ways=2, queries=2, episodes=6000)
    rows = np.concatenate([episodes.support, episodes.query], 2).reshape(-1, 3)
    orders, counts = np.unique(rows, axis=0, return_counts=True)
    assert len(orders) == 24 + 6 and chisquare(counts, [250] * 24 + [1000] * 6).pvalue > 0.001


@pytest.mark.parametrize("fit", [IFSLClassifier().fit, BaseClasses.from_features])
def test_features_that_overflow_or_are_in_another_order_are_refused(fit):
    with pytest.raises(InputError, match="too large"):
        fit(1e25 * X, y)
    with pytest.raises(InputError, match="different indexes"):
        fit(pd.DataFrame(X)[::-1], pd.Series(y))
