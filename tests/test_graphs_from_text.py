"""GCI's steps against independent calculations, and its estimator, with made-up word vectors."""

import math
import statistics
from collections import Counter
from copy import deepcopy

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib import pyplot as plt
from scipy.stats import bernoulli
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from causalnb import GCIClassifier, InputError, draw_graph, learn_label_graphs
from causalnb.core.style import font_families, plot_intervals
from causalnb.foundations.structure import discover_with_oracle
from causalnb.text.clauses import read_corpus, word_offsets
from causalnb.text.factor_networks import ChainNetwork
from causalnb.text.graphs_from_text import (
    attention_target,
    causal_chains,
    family_bic,
    graph_weights,
    matched_strength,
    order_constraints,
    yake_scores,
)
from causalnb.text.keyword_counts import keyword_counts
from causalnb.worlds.offences import ACT_WORDS, CHARGES, offence_world, write_cases

WORLD = offence_world()
CASES = WORLD.sample(400, reveal=True)
TEXTS, LABELS = write_cases(CASES), CASES["charge"]
VOCABULARY = read_corpus(TEXTS).vocabulary
VECTORS = dict(zip(VOCABULARY, np.random.default_rng(0).normal(size=(200, 300)), strict=False))
VECTORS |= {word: VECTORS[words[0]] for words in ACT_WORDS.values() for word in words}
VECTORS["swindled"] = VECTORS["deceived"]
QUICK = {"model": VECTORS, "bootstrap": 0, "keywords": 14, "steps": 40, "device": "cpu"}
PETS = ["a cat purred", "a dog barked"] * 15


@pytest.fixture(scope="module")
def fitted():
    return GCIClassifier(**QUICK).fit(TEXTS, LABELS)


@pytest.fixture(scope="module", params=["forest", "attention", "chains"])
def each(request, fitted):
    return fitted.with_decision(request.param, TEXTS, LABELS)


def test_words_clauses_and_offsets():
    texts = ["İt cost 3.5, Ｂob's 🙂 pay.", "", "...", "王某谎称有货，骗取定金。"]
    corpus = read_corpus(texts)
    words = corpus.vocabulary[corpus.words].tolist()
    assert words[1:6] == ["cost", "3", "5", "bob's", "pay"] and {"谎称", "骗取"} < set(words)
    assert corpus.clauses[:7].tolist() == [0, 0, 0, 0, 1, 1, 0] and corpus.clauses[-1] == 1
    assert corpus.lengths.tolist() == [len(word_offsets(text)) for text in texts]
    assert [texts[3][a:b] for a, b in word_offsets(texts[3])] == words[6:]
    assert not {"王某", "3"} & set(corpus.vocabulary[corpus.content])


def test_yake_equals_a_count_by_hand():
    corpus = read_corpus(TEXTS)
    ours = yake_scores(keyword_counts(corpus, np.searchsorted(CHARGES, LABELS))[0], 3)
    pool = [text for text, label in zip(TEXTS, LABELS, strict=True) if label == "fraud"]
    clauses = [(n, c.split()) for text in pool for n, c in enumerate(text.lower().split(". "))]
    clauses = [(n, [word.strip(".") for word in words]) for n, words in clauses]
    counts = Counter(word for _, words in clauses for word in words)
    content = [counts[word] for word in corpus.vocabulary[corpus.content] if word in counts]
    assert len(ours) > 5 and ours.is_monotonic_increasing and "victim" not in ours
    for word, score in ours.items():
        at = [(words, i) for _, words in clauses for i, w in enumerate(words) if w == word]
        left = [w for words, i in at for w in words[max(i - 2, 0) : i]]
        right = [w for words, i in at for w in words[i + 1 : i + 3]]
        diversity = sum(len(set(side)) / len(side) for side in (left, right) if side)
        r = 1 + diversity * counts[word] / max(counts.values())
        holding = [n for n, words in clauses if word in words]
        f = counts[word] / (statistics.mean(content) + statistics.pstdev(content))
        position = math.log(math.log(3 + statistics.median(holding)))
        s = r * position / ((f + len(holding) / len(clauses)) / r)
        shares = pd.Series(TEXTS).str.lower().str.contains(rf"\b{word}\b").groupby(LABELS).mean()
        users = (shares >= shares.max() / 1.5 - 1e-12).sum()
        assert score == pytest.approx(s / (counts[word] * (1 + s) * math.log2(4 / (1 + users))))


def test_order_counts_only_texts_with_both_and_needs_more_than_the_ratio():
    first = pd.DataFrame({"a": [0, 0, 0, 5, 5, 9], "b": [1, 1, 1, 1, 1, np.nan]})
    assert order_constraints(first) == []
    assert order_constraints(first.drop(index=4)) == [("b", "a")]


def test_independent_causes_meet_at_a_collider():
    graph = discover_with_oracle("a, b -> c")
    assert (graph.edge("a", "c"), graph.edge("b", "c"), graph.edge("a", "b")) == ("o->", "o->", "")


def test_samples_have_the_stated_frequencies():
    graph = discover_with_oracle("a, b -> c; c -> d; e -> f; g -> h; i -> j; h <-> j")
    seen = Counter(edge for dag in graph.sample_dags(900) for edge in dag.edges)
    expected = {"cd": 1, "ac": 1 / 2, "ef": 1 / 3, "fe": 1 / 3, "hj": 0, "jh": 0, "ca": 0}
    assert {e: seen[tuple(e)] / 900 for e in expected} == pytest.approx(expected, abs=0.05)


def test_bic_is_a_penalised_likelihood_and_equal_on_equivalent_graphs():
    chances = CASES.groupby(["threat", "weapon"])["injury"].transform("mean")
    expected = bernoulli.logpmf(CASES["injury"], chances).sum() - 2 * math.log(400)
    assert family_bic(CASES, "injury", ["threat", "weapon"]) == pytest.approx(expected)
    a, b, c = "weapon", "threat", "injury"
    chain, fork, collider = (
        sum(family_bic(CASES, node, list(graph.pred[node])) for node in graph)
        for graph in map(nx.DiGraph, [[(a, b), (b, c)], [(b, a), (b, c)], [(a, b), (c, b)]])
    )
    assert chain == pytest.approx(fork) and abs(chain - collider) > 1


def test_weights_sum_to_one_rise_with_bic_and_share_ties():
    weights = graph_weights([-9002, -9001, -9000])
    assert weights == pytest.approx(np.exp([0, 1, 2]) / np.exp([0, 1, 2]).sum())
    assert graph_weights([-7] * 4) == pytest.approx([0.25] * 4)


def test_matching_is_stratification_or_a_difference_of_means():
    table = WORLD.sample(3000, reveal=True)
    means = table.groupby(["threat", "lie", "injury"])["robbery"].mean().unstack()
    expected = np.average(means[1] - means[0], weights=table.groupby(["threat", "lie"]).size())
    assert matched_strength(table, "injury", "robbery", ["threat", "lie"]) == pytest.approx(
        expected
    )
    plain = table.groupby("injury")["robbery"].mean().diff()[1]
    assert matched_strength(table, "injury", "robbery") == pytest.approx(plain)


def test_the_true_acts_give_the_true_strengths():
    table, acts = WORLD.sample(6000), list(ACT_WORDS)
    later = [(b, a) for i, a in enumerate(acts) for b in acts[i + 1 :]]
    found = learn_label_graphs(table[acts], table["charge"], later, bootstrap=0, samples=60)
    for act in ("lie", "threat"):
        truth = [WORLD.effect(act, charge) for charge in CHARGES]
        assert found.strengths.loc[act].tolist() == pytest.approx(truth, abs=0.07)
    assert not found.strengths.loc[["mask", "payment", "weapon"]].any(axis=None)
    for label, graphs in found.weighted.items():
        bics = [
            sum(
                family_bic(
                    table.assign(**{f"[{label}]": table["charge"] == label}), n, list(g.pred[n])
                )
                for n in g
            )
            for g, _ in graphs
        ]
        assert [weight for _, weight in graphs] == pytest.approx(graph_weights(bics))
        assert all(nx.is_directed_acyclic_graph(g) and not g.succ[f"[{label}]"] for g, _ in graphs)
    assert nx.is_directed_acyclic_graph(found.best)


def test_the_attention_target_is_a_softmax_over_causes():
    expected = np.array([np.exp(0.5), 0, 0, np.exp(0.2)])
    assert attention_target(np.array([0.5, 0, -0.4, 0.2])) == pytest.approx(
        expected / expected.sum()
    )
    assert not attention_target(np.array([0, -0.4])).any()


def test_chains_follow_the_graph_and_the_text_s_order():
    one, other = nx.DiGraph(["ab", "bc", "cy", "dy"]), nx.DiGraph(["cy", "ad", "bd"])
    graphs = [(one, 0.75), (other, 0.25)]
    assert causal_chains("abc", graphs, "y") == {("a", "b", "c"): 0.75, ("c",): 0.25}
    assert causal_chains("cba", graphs, "y") == {("c",): 1}
    assert causal_chains("ab", graphs, "y") == {}


def test_a_chain_is_read_at_its_last_word():
    network, vectors = ChainNetwork(5, 2).eval(), torch.randn(4, 5)
    chains = np.array([[[2, 1, -1, -1]], [[0, 1, 2, 3]]])
    state = network.lstm(network.reader(vectors[None, [2, 1]]))[0][0, -1]
    got = network(vectors, chains, np.array([[0.5], [1]]))[0]
    assert torch.allclose(got, network.head(0.5 * state), atol=1e-6)


def test_each_decision_learns_and_ignores_the_rest_of_the_batch(each):
    later = WORLD.sample(200, 1)
    texts = write_cases(later, 1)
    assert each.score(texts, later["charge"]) > 0.75
    odd = ["", "🙂", "他没有来。", "word " * 3000, *texts[:3]]
    alone = np.vstack([each.predict_proba([text]) for text in odd])
    assert np.allclose(each.predict_proba(odd), alone, atol=1e-5) and np.allclose(alone.sum(1), 1)
    assert each.predict([]).shape == (0,) and each.explain("").factors.empty


def test_a_saved_model_decides_explains_and_draws_the_same(each, tmp_path):
    changed = deepcopy(each).set_params(decision="chains", random_state=5)  # but not fitted again
    GCIClassifier.load(changed.save(tmp_path), "cpu").save(tmp_path)
    loaded, texts = GCIClassifier.load(tmp_path, "cpu"), [*TEXTS[:50], "He swindled the victim."]
    assert np.array_equal(loaded.predict_proba(texts), each.predict_proba(texts))
    assert repr(loaded.explain(TEXTS[1])) == repr(each.explain(TEXTS[1]))
    assert repr(loaded.graphs_.searches) == repr(each.graphs_.searches)
    drawn = [[text.get_text() for text in model.plot().texts] for model in (loaded, each)]
    assert sorted(drawn[0]) == sorted(drawn[1])
    plt.close("all")


def test_the_constraint_moves_attention_to_the_cause(fitted):
    text = "He had a mask on. He had a knife with him. He threatened the victim. He left."
    free, pulled = (
        fitted.with_decision("attention", TEXTS, LABELS, constraint=weight).explain(text).attention
        for weight in (0, 5)
    )
    assert pulled["threatened"] > max(free["threatened"], 0.5) and pulled.sum() == pytest.approx(1)
    assert fitted.decision == "forest"


def test_an_explanation_finds_an_unseen_synonym_and_escapes_the_text(fitted):
    explanation = fitted.explain("<script> He SWINDLED the victim.")
    (name,) = explanation.factors.index
    assert set(fitted.factors_[name]) == set(ACT_WORDS["lie"]) and explanation.label == "fraud"
    assert explanation.chains[0][0] == ["swindled"] and name not in explanation.absent
    assert "[SWINDLED|" in repr(explanation) and "<script>" not in explanation._repr_html_()
    table = fitted.factor_table(pd.Series(TEXTS, index=range(400, 0, -1)))
    assert table[name].tolist() == CASES["lie"].astype(bool).tolist() and table.index[0] == 400


@pytest.mark.parametrize("names", [("cat", "dog"), (True, False), (7, 3), (0.5, 1.0)])
def test_a_word_that_settles_the_label_is_kept_whatever_the_labels(names, tmp_path):
    labels = pd.Series(names * 15, index=range(30, 0, -1), dtype="category")
    model = GCIClassifier(model={"cat": [1, 0], "dog": [0, 1]}, bootstrap=1).fit(PETS, labels)
    for copy in (model, GCIClassifier.load(model.save(tmp_path))):
        assert repr(copy.predict(PETS[:2]).tolist()) == repr(list(names))
    assert model.strengths_.abs().sum().min() >= 1 - 1e-9
    assert model.explain(PETS[0]).label == names[0] and model.plot().texts
    plt.close("all")


def test_the_same_seed_gives_the_same_network_and_leaves_global_state_alone():
    model = GCIClassifier("attention", **QUICK | {"steps": 3, "factors": 6, "clauses": (1, 5)})
    state = torch.get_rng_state()
    first, second = (clone(model).fit(TEXTS[:60], LABELS[:60]) for _ in range(2))
    assert np.array_equal(first.predict_proba(TEXTS[:9]), second.predict_proba(TEXTS[:9]))
    assert torch.equal(state, torch.get_rng_state()) and len(first.factors_) <= 6


@pytest.mark.filterwarnings("error:Glyph")
def test_chinese_is_learned_saved_and_drawn(tmp_path):
    texts = ["他谎称有货，骗取定金。", "他撬开门锁，盗走手机。"] * 12
    model = GCIClassifier(model="stand-in", bootstrap=0, similarity=1, factors=9)
    model = GCIClassifier.load(model.fit(texts, ["诈骗", "盗窃"] * 12).save(tmp_path))
    assert model.predict(texts[:2]).tolist() == ["诈骗", "盗窃"]
    intervals = plt.subplots()[1]
    plot_intervals(intervals, ["诈骗"], ["naive"], [(1, 0, 2)])
    drawn = [model.plot(title="图"), model.plot_strengths(), draw_graph("谎称 -> 诈骗", title="图")]
    for axes in [*drawn, intervals]:
        axes.figure.canvas.draw()
    assert "[诈骗]" in [text.get_text() for text in drawn[0].texts]
    plt.close("all")


def test_latin_text_keeps_the_user_s_font():
    assert font_families("café → $5") == plt.rcParams["font.family"]
    assert font_families("a 图")[:-1] == plt.rcParams["font.family"]


def test_finding_no_cause_is_said():
    labels = np.random.default_rng(0).integers(2, size=400)
    with pytest.warns(UserWarning, match="No factor was found"):
        model = GCIClassifier(**QUICK).fit(TEXTS, labels)
    assert model.plot().texts and not model.plot_strengths().texts
    plt.close("all")


def test_a_refused_fit_leaves_the_last_one(fitted):
    model = deepcopy(fitted)
    with pytest.raises(InputError, match="no keywords"):
        model.fit([""] * 20, [0, 1] * 10)
    assert model.predict(TEXTS[:5]).tolist() == fitted.predict(TEXTS[:5]).tolist()
    with pytest.raises(NotFittedError):
        clone(model).predict(TEXTS)
    with pytest.raises(InputError, match="those of the fit"):
        model.with_decision("chains", PETS, [0, 1] * 15)


@pytest.mark.parametrize(
    ("settings", "texts", "labels", "message"),
    [
        ({}, "one text", [0], "list or column of texts"),
        ({}, [*PETS[1:], None], [0, 1] * 15, "rows 29"),
        ({}, PETS[:10], [0, 1] * 5, "at least 20"),
        ({}, PETS, [0] * 30, "two or more classes"),
        ({}, PETS, [0, 1], "30 texts"),
        ({}, ["a cat purred"] * 30, [0, 1] * 15, "no keywords"),
        ({"decision": "chain"}, PETS, [0, 1] * 15, "Did you mean 'chains'"),
        ({"similarity": 0}, PETS, [0, 1] * 15, "similarity"),
        ({"constraint": -1}, PETS, [0, 1] * 15, "constraint"),
        ({"clauses": (4, 2)}, PETS, [0, 1] * 15, "stop of clauses"),
        ({"keywords": 0}, PETS, [0, 1] * 15, "keywords"),
        ({"model": {"Cat": [1, 2]}}, PETS, [0, 1] * 15, "lower case"),
        ({"model": {"cat": [1], "dog": [1, 2]}}, PETS, [0, 1] * 15, "one length"),
    ],
)
def test_bad_input_is_named(settings, texts, labels, message):
    with pytest.raises(InputError, match=message):
        GCIClassifier(**QUICK | settings).fit(texts, labels)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (CASES[["charge"]], "0 or 1"),
        (CASES[["lie"]] * 0, "two rows"),
        (CASES.to_numpy(), "DataFrame"),
    ],
)
def test_a_bad_table_is_named(table, message):
    with pytest.raises(InputError, match=message):
        learn_label_graphs(table, LABELS)


@pytest.mark.gpu
@pytest.mark.parametrize("decision", ["attention", "chains"])
def test_cuda_agrees_with_the_cpu(decision):
    model = GCIClassifier(decision, **QUICK | {"device": "cuda"}).fit(TEXTS, LABELS)
    assert next(model.decider_.parameters()).is_cuda
    on_gpu = model.predict_proba(TEXTS)
    model.decider_.cpu()
    assert np.allclose(on_gpu, model.predict_proba(TEXTS), atol=5e-3)
    assert model.score(TEXTS, LABELS) > 0.75


def test_categorical_factors_are_read_and_a_continuous_label_is_refused():
    table = CASES[["lie", "threat"]]
    plain, coded = (
        learn_label_graphs(each, LABELS, bootstrap=0, samples=2).strengths
        for each in (table, table.astype("category"))
    )
    assert plain.equals(coded) and plain.any(axis=None)
    with pytest.raises(InputError, match="400 classes"):
        learn_label_graphs(table, np.linspace(0, 1, len(table)))
