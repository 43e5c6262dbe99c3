"""Graphs from text

The cases come from the offence world. The authors' search needs Java, so the peer for graphs and strengths is causal-learn's FCI, pgmpy's BIC and DoWhy's matching, with each distinct question asked once. Both sides search once for each charge, with no bootstrap, and draw 20 DAGs. `learn_label_graphs` takes the eight true acts. Keywords are the top 25 of each charge, against yake 0.7.3, whose score has no rarity term. The plain classifier takes its keywords from scikit-learn's chi-squared test, groups their MiniLM vectors by k-means, and grows the same forest on the peer's strengths. Both have twelve factors.

The plain classifier encodes only its keywords, where `GCIClassifier` encodes every distinct word so as to recognise synonyms. Both sides grow and ask the same hundred trees.
"""

import contextlib
import io
import json
import logging
import warnings
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from causallearn.graph.GraphNode import GraphNode
from causallearn.search.ConstraintBased.FCI import fci
from causallearn.utils.PCUtils.BackgroundKnowledge import BackgroundKnowledge
from dowhy import CausalModel
from peers import run_peer
from pgmpy.structure_score import BIC
from scipy.special import softmax
from sklearn.cluster import KMeans
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.feature_selection import chi2
from spurious_words_speed import minilm
from timing import Timing, compare, measure, row, section

from causalnb import GCIClassifier, Graph, identify, learn_label_graphs
from causalnb.text.clauses import read_corpus
from causalnb.text.graphs_from_text import yake_scores
from causalnb.text.keyword_counts import keyword_counts
from causalnb.worlds.offences import ACT_WORDS, CHARGES, offence_world, write_cases

WORLD, ACTS, SIZES, FACTORS = offence_world(), list(ACT_WORDS), (300, 10_000), 12
CAUSES = "lie", "threat", "injury"
FORBIDDEN = [(later, act) for i, act in enumerate(ACTS) for later in ACTS[i + 1 :]]
TRUTH = np.array([[WORLD.effect(a, c) * (a in CAUSES) for c in CHARGES] for a in ACTS])


def cases(size, seed):
    table = WORLD.sample(size, seed)
    return table.assign(text=write_cases(table, seed))


def our_keywords(texts, charges):
    tables = keyword_counts(read_corpus(texts), np.searchsorted(CHARGES, charges))
    return [word for table in tables for word in yake_scores(table, 3).index[:25]]


def found(*keywords):
    wanted = {word for act in CAUSES for word in ACT_WORDS[act]}
    counts = (len(wanted & set(words)) for words in keywords)
    return "{} and {} of the causes' {} words".format(*counts, len(wanted))


def peer_column(factors, label, forbidden):
    data, knowledge = factors.assign(y=label), BackgroundKnowledge()
    for cause, effect in [*forbidden, *(("y", name) for name in factors)]:
        knowledge.add_forbidden_by_node(GraphNode(cause), GraphNode(effect))
    with contextlib.redirect_stdout(io.StringIO()):
        options = {"background_knowledge": knowledge, "show_progress": False}
        ends = fci(data.to_numpy(), "gsq", 0.01, node_names=list(data), **options)[0].graph.T
    marks = np.select([ends == 2, ends == 1, ends == -1], [1, 2, 3])
    dags = Graph(tuple(data), marks, "pag", "fci").sample_dags(20)
    family = cache(BIC(data).local_score)
    weights = softmax([sum(family(node, tuple(dag.pred[node])) for node in dag) for dag in dags])

    @cache
    def strength(act, confounders):
        model = CausalModel(data.astype({act: bool}), act, "y", common_causes=list(confounders))
        method = "propensity_score_matching" if confounders else "linear_regression"
        return model.estimate_effect(model.identify_effect(), f"backdoor.{method}").value

    column = pd.Series(0.0, list(factors))
    for dag, weight in zip(dags, weights, strict=True):
        for act in dag.pred["y"] if weight > 1e-3 else ():
            column[act] += weight * strength(act, tuple(identify(dag, act, "y").confounders))
    return column


def peer_strengths(factors, charges, forbidden=()):
    return np.column_stack([peer_column(factors, 1 * (charges == c), forbidden) for c in CHARGES])


def plain_classifier(texts, charges):
    counter = CountVectorizer(binary=True, stop_words="english", min_df=3)
    best = np.argsort(-chi2(counts := counter.fit_transform(texts), charges)[0])[:40]
    vectors = minilm(counter.get_feature_names_out()[best].tolist())
    groups = np.eye(FACTORS)[KMeans(FACTORS, n_init=10, random_state=0).fit_predict(vectors)]
    factors = pd.DataFrame(1 * (counts[:, best] @ groups > 0)).add_prefix("f")
    strengths = peer_strengths(factors, charges)
    forest = RandomForestClassifier(random_state=0).fit(factors.to_numpy() @ strengths, charges)
    return lambda texts: forest.predict(
        (counter.transform(texts)[:, best] @ groups > 0) @ strengths
    )


def errors(ours, theirs):
    means = (np.abs(np.asarray(each) - TRUTH).mean() for each in (ours.strengths, theirs))
    return "mean errors {:.3f} and {:.3f}".format(*means)


def classifiers(table, test):
    def accuracies(*answers):
        return "{:.1%} and {:.1%} right".format(*((a == test["charge"]).mean() for a in answers))

    given, label = (table["text"], table["charge"]), f"{len(table):,} cases"
    ours = measure(partial(GCIClassifier(factors=FACTORS, bootstrap=0).fit, *given), warm_up=False)
    theirs = measure(partial(plain_classifier, *given), warm_up=False)
    predict, plain = (partial(each, test["text"]) for each in (ours.result.predict, theirs.result))
    row("`GCIClassifier`, fit", label, ours, "plain", theirs, accuracies(predict(), plain()))
    compare("`GCIClassifier`, predict", label, predict, {"plain": plain}, accuracies)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    tables, warm = [cases(size, 71) for size in SIZES], cases(100, 0)
    with TemporaryDirectory() as folder:
        pools = [table.groupby("charge")["text"].agg(" ".join).tolist() for table in tables]
        (path := Path(folder, "pools.json")).write_text(json.dumps(pools))
        yakes = run_peer(
            ["yake==0.7.3"], Path(__file__).with_name("graphs_from_text_peer.py"), path
        )
    GCIClassifier(factors=4, bootstrap=0).fit(warm["text"], warm["charge"])
    plain_classifier(warm["text"], warm["charge"])
    section(__doc__)
    for table, yake in zip(tables, yakes, strict=True):
        label, given = f"{len(table):,} cases", (table[ACTS], table["charge"], FORBIDDEN)
        ours, theirs = measure(partial(our_keywords, table["text"], table["charge"])), Timing(*yake)
        row("keywords alone", label, ours, "yake", theirs, found(ours.result, theirs.result))
        peers = {"causal-learn, pgmpy, DoWhy": partial(peer_strengths, *given)}
        ours = partial(learn_label_graphs, *given, bootstrap=0)
        compare("`learn_label_graphs`", label, ours, peers, errors, warm_up=False)
        classifiers(table, cases(len(table), 72))
