"""Effects of text

Real reviews get a planted effect, confounded by their department. CausalBERT (CausalNLP 0.8.1) is timed on one padded batch of 16 and scaled up, so its error is not measured. Beside `text_effect` it has three epochs and 128 tokens; `w_adjust` and it both get one epoch and 16 tokens. Loading a model is left out, and the cache starts empty. With vectors given, the texts come from the review world, and the plain version is AIPW on five folds of scikit-learn's ridge and logistic regressions. The plain T-boost makes the same seven fits on `CountVectorizer`'s words.

CausalNLP's T-learner uses no encoder and gives no interval; nearly all of a first call to `text_effect` is the encoder. With vectors given, the plain version fits three untuned models a fold, while `text_effect` counts the words, tunes four ridge regressions, estimates with and without the text, and gives an interval. Both sides of `t_boost` make the same seven fits.
"""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from peers import run_peer
from scipy import sparse
from scipy.special import ndtr
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import KFold, StratifiedKFold, cross_val_predict
from text_effect_accuracy import draw, odd_reviews
from timing import Timing, cold, compare, measure, row, same, section

from causalnb import Tuning, matrix_adjust, t_boost, text_effect, w_adjust
from causalnb.worlds.reviews import review_world

PEER = ["causalnlp==0.8.1", "transformers==4.46.3", "torch==2.13.0", "pandas<3"]
TRUTH = ndtr(-1) - ndtr(-2)  # by symmetry, the same in the department and outside it
COLUMNS = "text", "t", "y"


def beside_causalnlp(table):
    with TemporaryDirectory() as folder:
        table[list(COLUMNS)].to_json(path := Path(folder, "reviews.json"))
        peer = run_peer(PEER, Path(__file__).with_name("text_effect_peer.py"), path)
    words, long, short = (Timing(*peer[name]) for name in ("words", "long", "short"))

    def show(call, given, part, ours, each):
        found = ours.result
        accuracy = f"error {found.value - TRUTH:+.3f}, unadjusted {found.naive - TRUTH:+.3f}"
        given = f"{len(part):,} reviews{given}"
        row(call, given, ours, "CausalBERT", each.scaled(len(part)), accuracy)

    def first_calls(part):
        estimate = partial(text_effect, part, *COLUMNS, extrapolate=True)
        show("`text_effect`", "", part, first := measure(estimate, warm_up=False), long)
        if part is table:
            errors = f"errors {first.result.value - TRUTH:+.3f} and {words.result - TRUTH:+.3f}"
            row("`text_effect`", "the same", first, "CausalNLP's TF-IDF T-learner", words, errors)
            coded = measure(partial(estimate, coded="z"), warm_up=False)
            show("`text_effect`", ", cached, 300 coded", part, coded, long)

    tune = partial(w_adjust, max_tokens=16, tuning=Tuning(epochs=1), extrapolate=True)
    cold(partial(text_effect, table[-100:], *COLUMNS, extrapolate=True))()
    cold(partial(tune, table[-100:], *COLUMNS))()
    for part in (table[:300], table):
        cold(partial(first_calls, part))()
    for part in (table[:300], table):
        tuned = measure(cold(partial(tune, part, *COLUMNS)), warm_up=False)
        show("`w_adjust`", "", part, tuned, short)


def plain_aipw(vectors, t, y):
    chances, predicted = np.empty(len(y)), np.empty((2, len(y)))
    for seen, held in KFold(5, shuffle=True, random_state=0).split(y):
        for arm in (0, 1):
            rows = seen[t[seen] == arm]
            predicted[arm, held] = Ridge().fit(vectors[rows], y[rows]).predict(vectors[held])
        model = LogisticRegression().fit(vectors[seen], t[seen])
        chances[held] = model.predict_proba(vectors[held])[:, 1]
    errors = t * (y - predicted[1]) / chances - (1 - t) * (y - predicted[0]) / (1 - chances)
    return np.mean(predicted[1] - predicted[0] + errors)


def with_vectors_given(size):
    table, random = review_world().sample(size, 41, reveal=True), np.random.default_rng(size)
    table["text"] += [f" {number}" for number in range(size)]
    facts = pd.get_dummies(table[["topic", "discounted"]]).to_numpy(float)
    vectors = facts @ random.normal(size=(5, 384)) + 2 * random.normal(size=(size, 384))
    vectors = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)
    known = dict(zip(table["text"], vectors, strict=True))
    names = "text", "perceived", "spent"
    compare(
        "`text_effect`",
        f"{size:,} texts, vectors given",
        lambda: text_effect(table, *names, model=lambda texts: [known[t] for t in texts]).value,
        {"plain": partial(plain_aipw, vectors, *(table[name].to_numpy() for name in names[1:]))},
        lambda ours, theirs: f"errors {ours - 1:+.3f} and {theirs - 1:+.3f}",
        warm_up=False,
    )


def plain_boost(texts, proxy):
    counter = CountVectorizer(binary=True, max_features=2000, token_pattern=r"\w+", dtype=float)
    words, zeros = counter.fit_transform(texts), proxy == 0
    first, second = (LogisticRegression(C=1 / (p * len(proxy))) for p in (0.00359, 0.00077))
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    c = cross_val_predict(first, words, proxy, cv=folds, method="predict_proba")[~zeros, 1].mean()
    g = first.fit(words, proxy).predict_proba(words[zeros])[:, 1]
    w, weights = np.minimum((1 - c) / c * g / (1 - g), 1), np.ones(len(proxy))
    weights[zeros] = 1 - w
    both = sparse.vstack([words, words[zeros]])
    second.fit(both, np.r_[proxy, np.ones(len(w))], np.r_[weights, w])
    chances, labels = second.predict_proba(words[zeros])[:, 1], proxy.copy()
    labels[zeros] = chances > chances.mean() + 0.22 * chances.std()
    return labels


def plain_matrix(table, missed, false_alarms):
    cells = table.groupby(["topic", "listed"])["spent"].agg(["size", "sum"]).unstack()
    unmix = np.linalg.inv([[1 - false_alarms, false_alarms], [missed, 1 - missed]])
    sizes, totals = (cells[name].to_numpy() @ unmix for name in ("size", "sum"))
    return np.diff(totals / sizes)[:, 0] @ sizes.sum(1) / len(table)


if __name__ == "__main__":
    reviews = odd_reviews()
    study = draw(reviews, "Dresses", "coin", seed=10_000)
    section(__doc__)
    beside_causalnlp(study.assign(t=1 * study["t"], y=1 * (study["y"] > 2)))
    for size in (10_000, 100_000):
        with_vectors_given(size)
    for size in (300, 30_000):
        texts = reviews["text"].sample(size, replace=size > len(reviews), random_state=size)
        given = texts.tolist(), 1 * texts.str.contains("love|great").to_numpy()
        plain = {"plain": partial(plain_boost, *given)}
        ours = partial(t_boost, *given)
        compare("`t_boost`", f"{size:,} reviews", ours, plain, same, warm_up=size < 1000)
    for size in (300, 30_000):
        table = review_world().sample(size, 43, reveal=True)
        ours = partial(matrix_adjust, table["listed"], table["spent"], table["topic"], 0.2, 0.03)
        plain = {"pandas": partial(plain_matrix, table, 0.2, 0.03)}
        compare("`matrix_adjust`", f"{size:,} rows", ours, plain)
