"""Mining causes and effects

CausalBank's authors released no code for these steps, so the plain versions share our rules, stems and constrained search. The texts are IMDb reviews, and the pairs are e-CARE's and WikiWhy's. Both sides stem each word afresh, and keep its spellings. The writer is flan-t5-small, with the same layers and dropout on both sides. The plain versions run networks in float32, while we train and encode in bfloat16 where the processor has it, with an empty cache.

Mining spends most of its time on the rules, and a graph of short pairs on filtering and stemming each distinct word: both sides must do those. A fit of one step also pays for a digest of the model, copies of it and writing the cache, and `score_answers` for the digest.
"""

from collections import Counter
from functools import partial
from itertools import pairwise, product

import numpy as np
import pandas as pd
import torch
from plain_networks import compare_fits, encode, train_writer
from timing import cold, compare, gap, same, section

from causalnb import (
    CauseEffectGenerator,
    build_word_graph,
    datasets,
    generate_constrained,
    mine_pairs,
    score_answers,
)
from causalnb.core.models import load_model
from causalnb.generation.cause_effect import ask
from causalnb.language.connectives import split_claim
from causalnb.language.decoding import load_writer
from causalnb.language.edits import sentences
from causalnb.language.stems import content_words, stem, stems

SEARCH = {"num_beams": 4, "max_new_tokens": 12}
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def afresh(call, *arguments):
    stem.cache_clear()
    return call(*arguments)


def mine(texts):
    return [pair[:2] for pair in mine_pairs(texts, unique=False)]


def mine_plainly(texts):
    claims = (
        split_claim(sentence, previous)
        for parts in map(sentences, texts)
        for previous, sentence in pairwise(["", *parts])
    )
    return [claim[:2] for claim in claims if claim]


def count_plainly(pairs):
    counts, spellings = Counter(), Counter()
    for pair in pairs.to_numpy():
        causes, effects = map(content_words, pair)
        spellings.update(causes + effects)
        counts.update(product({*map(stem, causes)}, {*map(stem, effects)}))
    return counts


def same_counts(graph, counts):
    edges = graph.edges()[["cause", "effect", "count"]].to_numpy()
    return "equal" if {(stem(i), stem(j)): n for i, j, n in edges} == counts else "DIFFERENT"


def neighbours(graph, texts):
    return [sum(graph.neighbours(text, "cause", min_count=1).values()) for text in texts]


def neighbours_plainly(edges, texts):
    """`edges` is indexed by the effect's stem."""
    near = (
        (edges.loc[[key for key in keys if key in edges.index]], keys) for keys in map(stems, texts)
    )
    others = (part[~part["cause"].isin(keys)] for part, keys in near)
    return [part.groupby("cause")["necessity"].sum().nlargest(10).sum() for part in others]


def words(reviews, pairs):
    for texts in (reviews[-100:], reviews):
        peers = {"the rules on every sentence": partial(mine_plainly, texts)}
        compare("`mine_pairs`", f"{len(texts):,} reviews", partial(mine, texts), peers, same)
    longer = [pair for text in reviews for pair in pairwise(sentences(text))]
    for part, what in [
        (pairs[:100], "pairs"),
        (pairs, "pairs"),
        (pd.DataFrame(longer, columns=pairs.columns), "pairs of reviews' sentences"),
    ]:
        ours, plain = (partial(afresh, call, part) for call in (build_word_graph, count_plainly))
        given = f"{len(part):,} {what}"
        compare("`build_word_graph`", given, ours, {"Counters": plain}, same_counts)
    for graph in map(build_word_graph, [pairs[:100], pairs]):
        edges, texts = graph.edges(), list(pairs["effect"][:20])
        edges = edges.assign(cause=edges["cause"].map(stem), effect=edges["effect"].map(stem))
        plain = partial(neighbours_plainly, edges.set_index("effect").sort_index(), texts)
        given, ours = f"20 texts, {len(edges):,} edges", partial(neighbours, graph, texts)
        compare("`WordGraph` neighbours", given, ours, {"pandas, indexed": plain})


def prompts_and_targets(pairs, direction):
    given = pairs["effect" if direction == "cause" else "cause"]
    return ask(given, direction), list(pairs[direction].str.rstrip(". "))


def fit(generator, pairs):
    return generator.fit(pairs).writers_["cause"]


def fit_plainly(generator, pairs):
    count_plainly(pairs)
    tasks = (prompts_and_targets(pairs, direction) for direction in ("cause", "effect"))
    return [train_writer(generator.model, *task, generator, ["decoder"], True) for task in tasks][0]


def generate_plainly(generator, texts):
    answers, writer = [], generator.writers_["cause"]
    for text in texts:
        for word in generator.graph_.neighbours(text, "cause"):
            forms = generator.graph_.forms(word)
            sets = [forms + [form.capitalize() for form in forms]]
            answers += generate_constrained(writer, ask([text], "cause"), sets, **SEARCH)
    return [answer.strip() for answer in answers]


def best_found(table, answers):
    best = table.groupby("row")["answer"].first()
    return f"best answer shared: {best.isin(answers).sum()} of {len(best)}"


def writing(pairs):
    generator = CauseEffectGenerator(load_writer(CauseEffectGenerator().model, "cpu"))
    fit_plainly(generator, pairs[:1])  # sets up the kernels
    for size in (16, 96):
        calls = (partial(call, generator, pairs[:size]) for call in (fit, fit_plainly))
        unseen = prompts_and_targets(pairs[-16:], "cause")
        compare_fits("`CauseEffectGenerator` fit", f"{size} pairs", *calls, *unseen)
    generator.graph_ = build_word_graph(pairs)
    generator.causes("It rained.", keywords=1, **SEARCH)
    asked = ["The bridge fell.", "She missed the bus.", "Prices rose.", "The dog barked."]
    for texts, given in [(asked[:1], "1 text"), (asked, "4 texts")]:
        compare(
            "`CauseEffectGenerator` generate",
            f"{given}, up to 10 keywords each",
            partial(generator.generate, texts, "cause", **SEARCH),
            {"a search a keyword": partial(generate_plainly, generator, texts)},
            best_found,
            warm_up=False,
        )


def score_plainly(encoder, texts, answers):
    vectors, rows = encode(encoder, [*texts, *(a for each in answers for a in each)]), []
    for text, each in zip(texts, answers, strict=True):
        ours = np.array([vectors[answer] for answer in each])
        between = ((ours @ ours.T).sum() - len(ours)) / (len(ours) * (len(ours) - 1))
        rows.append([(ours @ vectors[text]).mean(), 1 - between])
    return rows


def scoring(pairs):
    encoder = load_model(ENCODER, "text", "cpu", torch.float32)
    for size in (10, 200):
        given = (
            list(pairs["effect"][:size]),
            np.reshape([*pairs["cause"][: 3 * size]], (-1, 3)).tolist(),
        )
        ours = cold(partial(score_answers, *given, device="cpu"))
        peers = {"transformers": partial(score_plainly, encoder, *given)}
        compare(
            "`score_answers`", f"{size} texts, 3 answers each", ours, peers, gap, warm_up=size < 99
        )


if __name__ == "__main__":
    section(__doc__)
    tables = datasets.load("e-care")["explanation_train"], datasets.load("wikiwhy")["pairs"]
    short = tables[0][["cause", "effect"]].sample(frac=1, random_state=8)
    every = pd.concat(tables)[["cause", "effect"]].sample(frac=1, random_state=9)
    words(list(datasets.load("imdb-counterfactual")["train"]["text"]), every)
    writing(short)
    scoring(short)
