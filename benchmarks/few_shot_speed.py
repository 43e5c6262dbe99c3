"""Few-shot episodes

Episodes have five ways and 15 queries a class, on 512 synthetic features. Each loop over episodes is timed and compared on the first 20, and scaled to all. The PyTorch loop has its features prepared beforehand, and trains an episode's eight heads as one tensor. scikit-learn fits the same objectives by L-BFGS, a head at a time.

Under 2x: the base classifier is L-BFGS on both sides, and its time goes on the same two matrix products a step. On one large task the classifier takes its stated 100 steps, where L-BFGS needs a handful. On 50 episodes, `query_hardness` spends its time on checks and on the base logits of the pool, which the plain version needs too.
"""

from functools import partial

import numpy as np
import pandas as pd
import torch
from few_shot_loops import loop_over_episodes, one_episode, prepare
from scipy.special import softmax
from scipy.stats import chisquare
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize
from timing import compare, measure, row, same, section

from causalnb import BaseClasses, IFSLClassifier, query_hardness, sample_episodes, score_episodes
from causalnb.vision.episodes import Episodes

LOOPED = 20


def random_features(classes, rows, seed):
    rng, labels = np.random.default_rng(seed), np.repeat(np.arange(classes), rows)
    features = 0.3 * rng.normal(size=(classes, 512))[labels] + rng.normal(size=(len(labels), 512))
    return features.clip(0).astype(np.float32), labels


def same_predictions(ours, theirs):
    return f"predictions {same(ours.argmax(-1).ravel(), theirs.argmax(-1).ravel())}"


def plain_base(features, labels):
    means = pd.DataFrame(normalize(features)).groupby(labels).mean()
    centred = features - (centre := features.mean(0))
    spread = np.linalg.norm(centred) / len(features) ** 0.5
    head = LogisticRegression(C=1e4 / len(features)).fit(centred / spread, labels)
    return BaseClasses(means, head.coef_ / spread, head.intercept_ - head.coef_ @ centre / spread)


def base_classes(classes, rows):
    features, labels = random_features(classes, rows + 20, rows)
    held = np.arange(len(labels)) % (rows + 20) < 20
    given = features[~held], labels[~held]

    def accuracies(*bases):
        guesses = (base.logits(torch.tensor(features[held])).argmax(1).numpy() for base in bases)
        return "held out, {:.1%} and {:.1%}".format(*(np.mean(g == labels[held]) for g in guesses))

    compare(
        "`BaseClasses.from_features`",
        f"{classes} classes of {rows} rows",
        partial(BaseClasses.from_features, *given, device="cpu"),
        {"scikit-learn": partial(plain_base, *given)},
        accuracies,
        warm_up=rows < 100,
    )


def plain_episodes(labels, episodes):
    rng, members = (
        np.random.default_rng(0),
        list(pd.Series(labels).groupby(labels).indices.values()),
    )
    classes = (rng.choice(len(members), 5, replace=False) for _ in range(episodes))
    rows = np.array([[rng.choice(members[c], 20, replace=False) for c in five] for five in classes])
    return Episodes(rows[..., :5], rows[..., 5:])


def sampling(labels, episodes):
    def evenness(*drawn):
        places = (np.bincount(each.support.ravel() % np.sum(labels == 0)) for each in drawn)
        return "even draws: p = {:.2f} and {:.2f}".format(*(chisquare(n).pvalue for n in places))

    ours = partial(sample_episodes, labels, shots=5, episodes=episodes)
    peers = {"a NumPy loop": partial(plain_episodes, labels, episodes)}
    compare("`sample_episodes`", f"{episodes:,} episodes", ours, peers, evenness)


def scikit_learn_heads(support, query, ways):
    labels = np.repeat(range(ways), support.shape[1] // ways)
    head = LogisticRegression(C=100 / len(labels), fit_intercept=False)
    blocks = (torch.nn.functional.pad(x, (0, 1), value=1).numpy() for x in (support, query))
    logits = [head.fit(s, labels).decision_function(q) for s, q in zip(*blocks, strict=True)]
    return softmax(np.mean(logits, 0), 1)


def one_task(base, ways, shots):
    features, labels = random_features(ways, shots + 15, ways)
    given = np.arange(len(labels)) % (shots + 15) < shots
    support, query, classifier = (
        features[given],
        features[~given],
        IFSLClassifier(base, device="cpu"),
    )

    def plain(fit, *settings):
        inputs = (prepare(rows, base, "combined") for rows in (support, query))
        return np.asarray(fit(*inputs, ways, *settings))

    compare(
        "`IFSLClassifier`: fit and predict",
        f"{ways} ways, {shots} shots",
        lambda: classifier.fit(support, labels[given]).predict_proba(query),
        {
            "scikit-learn": partial(plain, scikit_learn_heads),
            "PyTorch": partial(plain, one_episode, "linear", "geometric", 10.0, 100),
        },
        same_predictions,
    )


def scikit_learn_loop(inputs, episodes):
    pairs = zip(episodes.support, episodes.query, strict=True)
    return np.array(
        [scikit_learn_heads(inputs[:, s.flat[:]], inputs[:, q.flat[:]], 5) for s, q in pairs]
    )


def scoring(base, features, labels, head, shots, count):
    episodes = sample_episodes(labels, shots=shots, episodes=count)
    given = (
        prepare(features, base, "combined"),
        Episodes(episodes.support[:LOOPED], episodes.query[:LOOPED]),
    )
    loops = {"a PyTorch loop": partial(loop_over_episodes, *given, head)}
    if head == "linear":
        loops["a scikit-learn loop"] = partial(scikit_learn_loop, *given)
    classifier = IFSLClassifier(base, head=head, device="cpu")
    ours = measure(partial(score_episodes, classifier, features, episodes), warm_up=False)
    timings = {name: measure(loop, warm_up=False) for name, loop in loops.items()}
    name = min(timings, key=lambda name: timings[name].seconds)
    accuracy = same_predictions(ours.result.probabilities[:LOOPED], timings[name].result)
    call, given = f"`score_episodes`, {head} head", f"{count:,} episodes, {shots}-shot"
    row(call, given, ours, name, timings[name].scaled(count / LOOPED), accuracy)


def plain_hardness(base, features, episodes):
    logits = (features @ base.weight.T + base.bias).clip(0)
    prototypes = logits[episodes.support].mean(2)
    prototypes /= np.linalg.norm(prototypes, axis=-1, keepdims=True)
    chances = softmax(normalize(logits)[episodes.query] @ prototypes[:, None].mT, -1)
    own = np.einsum("ewqw->ewq", chances)
    return np.log((1 - own) / own)


def hardness(base, features, labels, count):
    given = base, features, sample_episodes(labels, shots=5, episodes=count)
    peers = {"NumPy, all at once": partial(plain_hardness, *given)}
    compare("`query_hardness`", f"{count:,} episodes", partial(query_hardness, *given), peers)


def main():
    base_classes(12, 40)
    base_classes(64, 300)
    base = BaseClasses.from_features(*random_features(60, 25, 11), device="cpu")
    features, labels = random_features(24, 50, 12)
    for episodes in (50, 20_000):
        sampling(labels, episodes)
    one_task(base, 5, 5)
    one_task(base, 25, 10)
    for setting in [
        ("linear", 5, 20),
        ("linear", 5, 2000),
        ("linear", 1, 20_000),
        ("cosine", 5, 2000),
        ("centroid", 5, 2000),
    ]:
        scoring(base, features, labels, *setting)
    for episodes in (50, 20_000):
        hardness(base, features, labels, episodes)


if __name__ == "__main__":
    section(__doc__)
    main()
