"""Edge cases and properties of NWGM and TDE beyond those that the lessons assert."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score
from sklearn.utils.estimator_checks import parametrize_with_checks

from causalnb import (
    AdjustedHead,
    ConfounderDictionary,
    DeconfoundedHead,
    InputError,
    TDEClassifier,
    nwgm,
)
from causalnb.neural import long_tail
from causalnb.neural.long_tail import folds, out_of_fold_accuracy, rival_predictions
from causalnb.neural.nwgm import exact_adjustment, nwgm_error_bound
from causalnb.neural.tde import exempt_background
from causalnb.worlds.pictures import Clouds, long_tail_counts


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_nwgm_on_batches_with_a_prior_for_each():
    logits, prior = torch.randn(2, 3, 5, 4).double(), torch.randn(2, 3, 5).double().softmax(-1)
    geometric = (logits.softmax(-1) ** prior[..., None]).prod(-2)
    assert torch.allclose(
        nwgm(logits, prior), geometric / geometric.sum(-1, keepdim=True), atol=1e-12
    )
    assert torch.allclose(nwgm_error_bound(logits, prior), 1 - geometric.sum(-1))
    assert torch.autograd.gradcheck(lambda f: nwgm(f, prior), logits.requires_grad_())


def test_nwgm_is_exact_when_strata_differ_by_a_constant_and_stable_at_extremes():
    logits = torch.randn(1, 4) + 1000 * torch.arange(3.0)[:, None]
    assert torch.allclose(
        nwgm(logits, [0.2, 0.3, 0.5]), exact_adjustment(logits, [0.2, 0.3, 0.5]), atol=1e-3
    )
    assert nwgm(torch.tensor([[1e4, 0], [0, 1e4]]).bfloat16(), [0.5, 0.5]).tolist() == [0.5, 0.5]


def test_the_two_class_bound():
    gaps, prior = 2 * torch.randn(1000, 4).double(), torch.full([4], 0.25)
    logits = torch.stack([0 * gaps, gaps], -1)
    error = (nwgm(logits, prior) - exact_adjustment(logits, prior))[:, 1].abs()
    assert (error <= gaps.var(1, correction=0) / (12 * 3**0.5)).all()


@pytest.mark.parametrize(
    ("logits", "prior", "cause"),
    [
        (torch.zeros(2, 3), [1, 1], "sum to 1"),
        (torch.zeros(2, 3), [1.5, -0.5], "non-negative"),
        (torch.zeros(2, 3), [0.2, 0.3, 0.5], "one weight for each stratum"),
        (torch.zeros(3), [1], "shape"),
        (torch.zeros(4, 1, 3), [[1], [1]], "has shape"),
        (torch.zeros(2, 3), ["a", "b"], "must be numbers"),
        (torch.zeros(2, 3), [float("nan"), 1], "sum to 1"),
        (torch.full((1, 3), torch.nan), [1], "NaN"),
    ],
)
def test_nwgm_refuses(logits, prior, cause):
    with pytest.raises(InputError, match=cause):
        nwgm(logits, prior)


def test_the_dictionary_holds_stratum_means_and_ignores_their_order():
    features, strata = torch.randn(50, 6), torch.arange(50) % 4
    layer = ConfounderDictionary.from_features(features, strata, query_width=3)
    assert layer.entries.numpy() == pytest.approx(
        pd.DataFrame(features.numpy()).groupby(strata.numpy()).mean().to_numpy(), abs=1e-6
    )
    query = torch.randn(2, 7, 3)
    before = layer(query)
    layer.entries, layer.prior = layer.entries.flip(0), layer.prior.flip(0)
    assert torch.allclose(layer(query[0, 0]), before[0, 0], atol=1e-6)  # multiplied the other way
    assert before.shape == (2, 7, 6) and torch.allclose(layer(query), before, atol=1e-6)
    with pytest.raises(InputError, match="at least one example"):
        ConfounderDictionary.from_features(features, 2 * strata)


def test_intervening_is_the_average_over_forced_strata():
    features, labels, strata = (
        torch.randn(9, 5),
        torch.arange(9) % 4,
        torch.tensor([0] * 6 + [1] * 3),
    )
    head = AdjustedHead(5, labels, strata)
    forced = [head(features, torch.full([9], z)).softmax(-1) for z in (0, 1)]
    assert torch.allclose(head.intervene(features), 2 / 3 * forced[0] + forced[1] / 3)
    geometric = forced[0] ** (2 / 3) * forced[1] ** (1 / 3)
    assert torch.allclose(head.intervene(features, False), geometric / geometric.sum(1, True))
    far = 500 * features[0]  # most classes' chances underflow
    expected = exact_adjustment(head.from_input(far) + head.from_stratum, head.prior)
    assert torch.allclose(head.intervene(far), expected, atol=1e-5)
    assert torch.equal(head(features, strata.bool()), head(features, strata))


ROWS, PAIR = torch.ones(2, 3), torch.tensor([0, 1])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: AdjustedHead(3, PAIR, PAIR)(ROWS, PAIR - 1), "from 0 to 1"),
        (lambda: AdjustedHead(3, PAIR, PAIR)(ROWS, PAIR[:, None]), "one number for each"),
        (lambda: AdjustedHead(3, PAIR, PAIR).intervene(ROWS / 0), "NaN or infinity"),
        (lambda: AdjustedHead(4, PAIR, PAIR).intervene(ROWS), "takes 4 features"),
        (lambda: AdjustedHead(3, PAIR * 10**12, PAIR), "limit"),
        (lambda: ConfounderDictionary.from_features(ROWS.numpy(), PAIR), "tensor"),
        (lambda: ConfounderDictionary.from_features(ROWS / 0, PAIR), "NaN or infinity"),
        (lambda: ConfounderDictionary.from_features(ROWS, PAIR * 10**12), "at least one"),
        (lambda: DeconfoundedHead(3, 2, alpha=float("nan")), "alpha"),
        (lambda: DeconfoundedHead(3, 2, momentum=9), "at most 1"),
        (lambda: DeconfoundedHead(3, 2)(ROWS.to("meta")), "on meta and the layer on cpu"),
    ],
)
def test_the_layers_refuse(call, cause):
    with pytest.raises(InputError, match=cause):
        call()


def test_the_head_follows_the_paper_s_equations():
    head, batches = DeconfoundedHead(6, 3, alpha=1.5), torch.rand(2, 4, 6)
    for batch in batches:
        head(batch)
    d = 0.9 * batches[0].mean(0) + batches[1].mean(0)
    x, expected = torch.rand(6), torch.zeros(3)
    for k, part in enumerate([slice(0, 3), slice(3, 6)]):
        for i in range(3):
            w, cosine = head.weight[i, k].detach(), torch.cosine_similarity(x[part], d[part], 0)
            expected[i] += (
                8
                / (w.norm() + 1 / 32)
                * (w @ x[part] / x[part].norm() - 1.5 * cosine * w @ d[part] / d[part].norm())
            )
    assert torch.allclose(head.eval()(x), expected, atol=1e-5) and torch.allclose(head.direction, d)
    restored = DeconfoundedHead(6, 3, alpha=1.5).eval()
    restored.load_state_dict(head.state_dict())
    restored.direction *= 40
    assert torch.allclose(restored(x), expected, atol=1e-5)


def test_zero_features_and_odd_widths_give_no_nan():
    head, x = DeconfoundedHead(7, 3), torch.zeros(2, 7, requires_grad=True)
    head(x).sum().backward()
    assert x.grad.isfinite().all() and head.eval()(x).tolist() == [[0] * 3] * 2


def test_a_batch_that_overflows_does_not_spoil_the_direction():
    head = DeconfoundedHead(3, 2)
    for batch in (ROWS, ROWS / 0):
        head(batch)
    assert torch.allclose(head.direction, torch.tensor(0.9))


def test_the_classifier_ignores_units_and_the_block_that_ran_a_backbone():
    features, labels = torch.randn(30, 4), pd.Series(np.arange(30) % 3, dtype="Int64")
    model = TDEClassifier(1.0, steps=10, device="cpu")
    expected = model.fit(features, labels).predict_proba(features)
    assert model.classes_.dtype.kind == "i"
    with torch.inference_mode(), torch.autocast("cpu"):
        for rows in (features * 2.0**-40, features * 2.0**80):
            assert np.allclose(model.fit(rows, labels).predict_proba(rows), expected)


@pytest.mark.parametrize("background", [0, -1])
def test_background_exemption(background):
    logits, direct = torch.randn(2, 5, 4)
    p, q = logits.softmax(1), direct.softmax(1)
    expected = (1 - p[:, background, None]) * q / (1 - q[:, background, None])
    expected[:, background] = p[:, background]
    assert torch.allclose(exempt_background(logits, direct, background), expected, atol=1e-6)


def test_out_of_fold_accuracy_is_balanced_and_unseen():
    labels = torch.tensor([0] * 20 + [1] * 5 + [2])
    guesses, rows = torch.randint(3, (26,)), torch.arange(26)

    def predict(known, _, other):
        assert not set(known.tolist()) & set(other.tolist())
        return guesses[other]

    assert out_of_fold_accuracy(predict, rows, labels).item() == pytest.approx(
        balanced_accuracy_score(labels, guesses)
    )
    assert all(labels[held].bincount()[1] in (1, 2) for held in folds(labels))


def test_corrections_help_on_a_long_tail_with_text_labels(monkeypatch):
    monkeypatch.setattr(long_tail, "fit_head", partial(long_tail.fit_head, steps=60))
    clouds, names = Clouds(10), np.array(list("jihgfedcba"))
    (x, y), (test, truth) = (
        clouds.sample(long_tail_counts(10, 300, 100)),
        clouds.sample(np.full(10, 100)),
    )
    tuned, plain = (TDEClassifier(alpha, steps=100).fit(x, names[y]) for alpha in ("auto", 0))
    assert tuned.alpha_ > 0 and tuned.score(test, names[truth]) > plain.score(test, names[truth])
    rivals = {
        k: (v.numpy() == truth).mean()
        for k, v in rival_predictions(*map(torch.tensor, (x, y, test))).items()
    }
    assert rivals["logit adjustment"] > rivals["linear"] > 0.3


@pytest.mark.parametrize(
    ("options", "labels", "cause"),
    [
        ({"alpha": "best"}, [0, 1], "alpha"),
        ({"alpha": -1}, [0, 1], "alpha"),
        ({}, [1, 1], "one class"),
        ({}, ["cat", np.nan], "no value in rows 1"),
        ({"weight_decay": -1}, [0, 1], "weight_decay"),
        ({"groups": 9}, [0, 1], "at least 9"),
    ],
)
def test_the_classifier_refuses(options, labels, cause):
    with pytest.raises(InputError, match=cause):
        TDEClassifier(**options).fit(np.eye(2), labels)


@parametrize_with_checks([TDEClassifier(steps=20, device="cpu")])
def test_it_is_a_scikit_learn_estimator(estimator, check):
    check(estimator)
