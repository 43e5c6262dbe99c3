"""Explaining stories

GLUCOSE's own scripts need Google Cloud, so these are plain versions, on GLUCOSE's stories. The writer is flan-t5-small. It answers after the larger of the two short fits, with at most 48 tokens. The plain versions run networks in float32, while we train and encode in bfloat16 where the processor has it, with an empty cache. Our scores include their bootstrap intervals, and the plain ones have none.

`fit` and `predict` make the same passes through the network as the plain versions, less those for answers that have ended, and a fit this short also pays for a digest of the model, a copy of it and writing the cache. `parse_rule` is little more than the `str.split` that it stands beside. On a few stories, `score_rules` and `story_graph` mostly pay for the encoder's digest and the bootstrap.
"""

from functools import partial

import networkx as nx
import numpy as np
import torch
from plain_networks import compare_fits, encode, generate, train_writer
from sacrebleu import corpus_bleu
from timing import cold, compare, same, section

from causalnb import DIMENSIONS, StoryExplainer, datasets, parse_rule, score_rules, story_graph
from causalnb.core.models import load_model
from causalnb.generation.rule_tables import read_questions
from causalnb.generation.rules import CONNECTIVES, Rule
from causalnb.generation.story_explainer import training_pairs
from causalnb.generation.story_explanations import rule_prompt
from causalnb.generation.story_graphs import SIMILARITY_MODEL, THRESHOLD
from causalnb.language.decoding import load_writer

FORMS = ["specific", "general"]


def fit(explainer, table):
    return explainer.fit(table).writer_


def fit_plainly(explainer, table):
    return train_writer(explainer.model, *training_pairs(table), explainer)


def write(explainer, table):
    return explainer.predict(table)["text"]


def write_plainly(explainer, table):
    prompts = list(map(rule_prompt, read_questions(table)))
    return generate(explainer.writer_, prompts, explainer.max_new_tokens)


def writing(training, key):
    explainer = StoryExplainer(load_writer(StoryExplainer().model, "cpu"), max_new_tokens=48)
    unseen = training_pairs(training[-4:])
    generate(explainer.model, ["Hello."], 2)  # sets up the kernels
    for size in (8, 32):
        calls = (partial(call, explainer, training[:size]) for call in (fit, fit_plainly))
        compare_fits("`StoryExplainer` fit", f"{size} rules", *calls, *unseen)
    for size in (5, 40):
        table = key[key["dimension"].isin(explainer.dimensions_)].sample(size, random_state=4)
        ours, plain = (partial(call, explainer, table) for call in (write, write_plainly))
        given, peers = f"{size} questions", {"`generate`": plain}
        compare("`StoryExplainer` predict", given, ours, peers, same, warm_up=False)


def parse_plainly(text):
    antecedent, connective, consequent = (" ".join(part.split()) for part in text.split(">"))
    if connective not in CONNECTIVES or not (antecedent and consequent):
        raise ValueError(text)
    return Rule(antecedent, connective, consequent)


def other_side(rule, dimension):
    return parse_plainly(rule)[0 if DIMENSIONS[dimension].before else 2]


def cosines(encoder, stories, sides):
    """For each story, a `[sides, sentences]` table."""
    vectors = encode(encoder, [text.rstrip(".!") for each in [*stories, *sides] for text in each])
    stacked = (
        [np.array([vectors[t.rstrip(".!")] for t in each]) for each in part]
        for part in (sides, stories)
    )
    return [a @ b.T for a, b in zip(*stacked, strict=True)]


def score(table, written):
    return [each.value for each in score_rules(table, written, device="cpu").intervals().values()]


def score_plainly(encoder, table, written):
    rows = zip(written["specific"], table["specific"], table["dimension"], strict=True)
    sides, agreed = (
        [[other_side(r, number) for r in [ours, *wanted]] for ours, wanted, number in rows],
        [],
    )
    for near, selected in zip(
        cosines(encoder, table["story"], sides), table["selected"], strict=True
    ):
        near[:, selected] = -1
        agreed.append(np.mean(near[1:].argmax(1) == near[0].argmax()))
    pairs = [(written[form], table[form]) for form in FORMS]
    pairs.append(([each[0] for each in sides], [each[1:] for each in sides]))
    bleus = [corpus_bleu([*ours], [*zip(*wanted, strict=True)]).score for ours, wanted in pairs]
    return [*bleus, np.mean(agreed)]


def same_scores(ours, theirs):
    bleus = "equal" if np.allclose(ours[:3], theirs[:3]) else "DIFFERENT"
    return f"BLEUs {bleus}; selection {ours[3]:.3f} and {theirs[3]:.3f}"


def graph_plainly(encoder, story, rules):
    claims = list(rules[["selected", "dimension", "specific"]].explode("specific").to_numpy())
    sides, graph = [other_side(rule, number) for _, number, rule in claims], nx.DiGraph()
    (table,) = cosines(encoder, [story], [sides])
    for (selected, number, _), side, near in zip(claims, sides, table, strict=True):
        other = (
            int(near.argmax()) if near.max() >= THRESHOLD and near.argmax() != selected else side
        )
        graph.add_edge(*((other, selected) if DIMENSIONS[number].before else (selected, other)))
    return graph


def shared_edges(ours, theirs):
    return f"{len(ours.graph.edges & theirs.edges)} of {len(ours.graph.edges)} edges shared"


def reading(key):
    rules = list(key["general"].explode())
    for texts in (rules[:10], rules * 10):
        ours, plain = (
            lambda f=f, texts=texts: [*map(f, texts)] for f in (parse_rule, parse_plainly)
        )
        compare("`parse_rule`", f"{len(texts):,} rules", ours, {"`str.split`": plain}, same)
    encoder, stories = (
        load_model(SIMILARITY_MODEL, "text", "cpu", torch.float32),
        key["story_id"].unique(),
    )
    for count in (5, 50):
        table = key[key["story_id"].isin(stories[-count:])]
        written = table[FORMS].map(lambda rules: rules[0])
        table = table.assign(**table[FORMS].map(lambda rules: rules[1:]))
        peers = {"sacreBLEU and transformers": partial(score_plainly, encoder, table, written)}
        ours = cold(partial(score, table, written))
        compare(
            "`score_rules`", f"{len(table)} answers", ours, peers, same_scores, warm_up=count < 9
        )
    for count in (1, 10):
        table = key[key["story_id"].isin(stories[:count])]
        story = [
            sentence for each in table.drop_duplicates("story_id")["story"] for sentence in each
        ]
        table = table.assign(
            selected=[story.index(row.story[row.selected]) for row in table.itertuples()]
        )
        ours = cold(partial(story_graph, story, table.drop(columns="story"), device="cpu"))
        peers = {"transformers and NetworkX": partial(graph_plainly, encoder, story, table)}
        given = f"{len(story)} sentences, {3 * len(table)} rules"
        compare("`story_graph`", given, ours, peers, shared_edges)


if __name__ == "__main__":
    section(__doc__)
    glucose = datasets.load("glucose")
    whole = glucose["test"][FORMS].map(
        lambda rules: "".join(rules).count(">") == 2 * len(rules) == 6
    )
    key, training = glucose["test"][whole.all(axis=1)], glucose["dev"]
    writing(training[training["specific"].map(len) == 1].sample(60, random_state=3), key)
    reading(key)
