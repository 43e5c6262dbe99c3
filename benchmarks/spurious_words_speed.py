"""Spurious words

The method has no package. The plain audit fits `CountVectorizer` and a logistic regression, cuts each top word's contexts with `str.split`, and matches them with scikit-learn's exact neighbours; it computes no standard errors and none of the judge's features. Both sides encode each distinct context once, with MiniLM in bfloat16 where the row says so, and otherwise by a random projection of its word counts. Matching alone is timed on random vectors of MiniLM's width, with the peer run on a tenth of the words and scaled up.

With MiniLM, most of the time is the encoder's on both sides. Without it, a large audit is mostly the product of every context with every other, which both sides compute, and a small one is mostly pandas building its tables. `WordJudge` is one call of scikit-learn's logistic regression, as its plain version is.
"""

from functools import partial

import numpy as np
import pandas as pd
import torch
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import scale
from timing import cold, compare, gap, measure, row, same, section

from causalnb import RobustWordClassifier, WordJudge, audit_words
from causalnb.core.models import load_model
from causalnb.text.embeddings import ENGLISH_MODEL
from causalnb.text.spurious_words import best_matches
from causalnb.text.word_index import WordIndex
from causalnb.worlds.namedrops import namedrop_world, true_word_effects, write_reviews

WORLD, TOP, WIDTH = namedrop_world("books"), 24, 384
TRUTH = true_word_effects(WORLD)["effect"].abs()


def projected(texts):
    counts = CountVectorizer().fit_transform(texts)
    vectors = counts @ np.random.default_rng(0).normal(size=(counts.shape[1], WIDTH))
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


@torch.no_grad()
def minilm(texts):
    (network, tokenizer), parts = load_model(ENGLISH_MODEL, "text"), []
    for start in range(0, len(texts), 64):
        batch = tokenizer(texts[start : start + 64], padding=True, return_tensors="pt")
        states = network(**batch.to(network.device)).last_hidden_state.float()
        parts.append((states * batch["attention_mask"][..., None]).sum(1))
    return torch.nn.functional.normalize(torch.cat(parts)).cpu().numpy()


def neighbours(queries, candidates):
    search = NearestNeighbors(n_neighbors=1, algorithm="brute").fit(candidates)
    return search.kneighbors(queries)[1][:, 0]


def plain_audit(texts, labels, encode):
    """Each top word's matched effect, and the classifier without the weaker half of them."""
    counter = CountVectorizer(binary=True, min_df=5, max_df=0.8)
    presence = counter.fit_transform(texts).tocsc()
    model, names = LogisticRegression().fit(presence, labels), counter.get_feature_names_out()
    top, found, effects = np.argsort(-abs(model.coef_[0]))[:TOP], [], {}
    for column in top:
        for text in presence[:, column].indices[:500]:
            at = (words := texts[text].split()).index(names[column])
            found.append((column, text, " ".join(words[max(at - 5, 0) : at] + words[at + 1 :][:5])))
    table = pd.DataFrame(found, columns=["column", "text", "context"])
    distinct = pd.Index(sorted(set(table["context"]), key=lambda text: (len(text), text)))
    vectors = encode(distinct.tolist())[distinct.get_indexer(table["context"])]
    outcomes = labels[table["text"]]
    for column in top:
        own, allowed = table["column"] == column, ~table["text"].isin(presence[:, column].indices)
        matched = outcomes[allowed][neighbours(vectors[own], vectors[allowed])]
        effects[column] = np.sign(model.coef_[0, column]) * np.mean(outcomes[own] - matched)
    model.coef_[0, sorted(effects, key=effects.get)[: TOP // 2]] = 0
    return pd.Series(effects.values(), names[top]), lambda X: model.predict(counter.transform(X))


def errors(audit, plain):
    means = ((effects - TRUTH).abs().mean() for effects in (audit.words["effect"], plain[0]))
    return "mean errors {:.3f} and {:.3f}".format(*means)


def audits(size, encoder):
    table = write_reviews(WORLD, size, 51)
    given, real = (table["text"].tolist(), table["label"].to_numpy()), encoder is minilm
    options = {"top": TOP, "model": None if real else encoder}
    label = f"{size:,} reviews{', MiniLM' * real}"
    plain = measure(partial(plain_audit, *given, encoder), warm_up=False)
    ours = measure(cold(partial(audit_words, *given, **options)), warm_up=False)
    row("`audit_words`", label, ours, "plain", plain, errors(ours.result, plain.result))
    if real:
        return
    test = write_reviews(namedrop_world("books", loyalty=0.5), size, 52)
    fitted = measure(partial(RobustWordClassifier(**options).fit, *given), warm_up=False)
    texts, predict = test["text"].tolist(), (fitted.result.predict, plain.result[1])

    def accuracies(*answers):
        return "{:.1%} and {:.1%} under shift".format(
            *((a == test["label"]).mean() for a in answers)
        )

    right = accuracies(*(each(texts) for each in predict))
    row("`RobustWordClassifier`, fit", label, fitted, "plain", plain, right)
    ours, theirs = (partial(each, texts) for each in predict)
    compare("`RobustWordClassifier`, predict", label, ours, {"scikit-learn": theirs}, accuracies)


def matching(size):
    random = np.random.default_rng(size)
    pairs = (random.choice(200, 2, replace=False) for _ in range(size // 2))
    index = WordIndex([f"w{first} w{second}" for first, second in pairs])
    table = index.contexts(index.words)
    vectors = random.normal(size=(len(table), WIDTH)).astype(np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)

    def some_words():
        found = {}
        for word in index.words[::10]:
            rows = np.flatnonzero(table["word"] == word)
            allowed = np.flatnonzero(~table["text"].isin(index.holders(word)))
            found |= zip(rows, allowed[neighbours(vectors[rows], vectors[allowed])], strict=True)
        return found

    ours = measure(partial(best_matches, vectors, table, index), warm_up=False)
    theirs = measure(some_words, warm_up=False)
    accuracy = same(ours.result[0][list(theirs.result)], theirs.result.values())
    scaled = theirs.scaled(len(table) / len(theirs.result))
    row("matching alone", f"{len(table):,} contexts", ours, "scikit-learn", scaled, accuracy)


def judging(size):
    random = np.random.default_rng(size)
    features = pd.DataFrame(random.normal(size=(size, 19)), [f"w{n}" for n in range(size)])
    genuine = (features[0] + random.normal(size=size) > 0)[: size // 2]

    def plain():
        scaled = pd.DataFrame(scale(features), features.index)
        model = LogisticRegression(class_weight="balanced").fit(scaled.loc[genuine.index], genuine)
        return model.predict_proba(scaled)[:, 1]

    peers = {"scikit-learn": plain}
    compare(
        "`WordJudge`", f"{size:,} words", lambda: WordJudge(features, genuine)(features), peers, gap
    )


if __name__ == "__main__":
    section(__doc__)
    warm = write_reviews(WORLD, 200)
    cold(partial(audit_words, warm["text"], warm["label"], top=4))()
    for size, encoder in [(600, minilm), (600, projected), (40_000, projected)]:
        audits(size, encoder)
    for size in (5_000, 50_000):
        matching(size)
    for size in (50, 2_000):
        judging(size)
