"""Choosing and explaining causes

e-CARE's own scripts do not run on its published files, so these are plain versions, on its questions. They use transformers in float32, with our models and trained layers, and like ours train without dropout. We train and choose in bfloat16 where the processor has it, with an empty cache. The explainer answers after the larger of its two short fits.

A fit of a few steps also pays for a digest of the model, a copy of it and writing the cache. Beyond that, both sides make the same passes through the network, and bfloat16 helps T5 less than it helps the chooser. `explain` makes the passes that `generate` does, less those for texts that have ended. On a hundred texts, the scores mostly pay for setting up their arrays, and `score_explanations` applies sacreBLEU's formula to each row, as the plain version does.
"""

import re
from copy import deepcopy
from functools import partial

import numpy as np
import torch
from plain_networks import compare_fits, descend, generate, train_writer
from rapidfuzz.distance import LCSseq
from sacrebleu.metrics import BLEU
from timing import cold, compare, measure, row, same, section

from causalnb import (
    CausalChooser,
    CausalExplainer,
    build_word_graph,
    ceq,
    datasets,
    score_explanations,
)
from causalnb.generation.joint_tuning import ask_why
from causalnb.generation.link_network import load_reader
from causalnb.generation.questions import read_questions
from causalnb.language.decoding import load_writer
from causalnb.language.stems import lower_words, stem

WORD = re.compile(r"[\u3400-\u9fff]|[^\W\u3400-\u9fff]+")  # a Chinese character is a word


def plain_scores(network, tokenizer, questions):
    tokens = tokenizer(read_questions(questions).pairs(), padding=True, return_tensors="pt")
    logits = network(**tokens).logits
    return (logits[:, 1] - logits[:, 0]).view(-1, 2) / 4


def choose_plainly(model, questions):
    with torch.no_grad():
        parts = (questions[start : start + 16] for start in range(0, len(questions), 16))
        return torch.cat([plain_scores(*model, part) for part in parts])


def train_plainly(model, questions):
    network = deepcopy(model.network).requires_grad_(True)
    network.deberta.requires_grad_(False).encoder.layer[-6:].requires_grad_(True)

    def loss(rows):
        part = questions.iloc[rows]
        scores = plain_scores(network, model.tokenizer, part)
        return torch.nn.functional.cross_entropy(scores, torch.tensor(part["label"].to_numpy()))

    descend(network, loss, len(questions), 16, 1e-4)
    return network, model.tokenizer


def choosing(questions):
    model, unseen = load_reader(CausalChooser().model, "cpu"), questions[-16:]
    chooser = CausalChooser(model, epochs=0).fit(questions[:1])
    chooser.predict(questions[:2]), choose_plainly(model, questions[:2])  # sets up the kernels
    for size, timed in [(8, 8), (320, 32)]:
        ours = measure(partial(chooser.predict, questions[:size]), warm_up=False)
        plain = measure(partial(choose_plainly, model, questions[:timed]), warm_up=False)
        beside = "batches of 16" + f", scaled from {timed}" * (timed < size)
        accuracy = same(ours.result[:timed], plain.result.argmax(1).numpy())
        row(
            "`CausalChooser` predict",
            f"{size} questions",
            ours,
            beside,
            plain.scaled(size / timed),
            accuracy,
        )

    def losses(ours, theirs):
        chances = ours.predict_proba(unseen), choose_plainly(theirs, unseen).softmax(1).numpy()
        found = [-np.log(each[range(len(unseen)), unseen["label"]]).mean() for each in chances]
        return "held-out loss {:.2f} and {:.2f}".format(*found)

    for size in (16, 64):
        ours = cold(partial(CausalChooser(model, epochs=1).fit, questions[:size]))
        peers = {"AdamW on shuffled batches": partial(train_plainly, model, questions[:size])}
        compare("`CausalChooser` fit", f"{size} questions", ours, peers, losses, warm_up=False)


def prompts_and_targets(facts):
    return ask_why(facts[["cause", "effect"]].to_numpy()), list(facts["explanation"])


def explaining(facts):
    explainer = CausalExplainer(load_writer(CausalExplainer().model, "cpu"), epochs=1)
    generate(explainer.model, ["Hello."], 2)  # sets up the kernels
    for size in (16, 80):
        compare_fits(
            "`CausalExplainer` fit",
            f"{size} explanations",
            lambda size=size: explainer.fit(facts[:size]).writer_,
            partial(train_writer, explainer.model, *prompts_and_targets(facts[:size]), explainer),
            *prompts_and_targets(facts[-16:]),
        )
    for part in (facts[-2:], facts[-64:]):
        plain = partial(generate, explainer.writer_, prompts_and_targets(part)[0], 32)
        ours, given = partial(explainer.explain, part), f"{len(part)} pairs"
        compare(
            "`CausalExplainer` explain",
            given,
            ours,
            {"`generate`": plain},
            same,
            warm_up=len(part) < 9,
        )


def ceq_plainly(known, floor, table):
    def strength(a, b):
        return sum(known.get((i, j), floor) for i in a for j in b) / (len(a) + len(b))

    rows = table[["cause", "effect", "explanation"]].to_numpy()
    words = ([[stem(w.removesuffix("'s")) for w in lower_words(t)] for t in row] for row in rows)
    return [max(strength(c + x, e), strength(c, x + e)) - strength(c, e) for c, e, x in words]


def score_plainly(explanations, references):
    metric, rows = BLEU(tokenize="none", effective_order=True), []
    for pair in zip(explanations, references, strict=True):
        a, b = (WORD.findall(text.lower()) for text in pair)
        bleu = metric.sentence_score(" ".join(a), [" ".join(b)]).score
        rows.append((bleu, 200 * LCSseq.similarity(a, b) / (len(a) + len(b)), 100 * (a == b)))
    return rows


def scoring(facts):
    graph = build_word_graph(facts)
    edges = graph.edges()[["cause", "effect", "necessity"]].to_numpy()
    known = {(stem(i), stem(j)): value for i, j, value in edges}
    for part in (facts[:100], facts):
        peers = {
            "loops over a ready dictionary": partial(ceq_plainly, known, 2 / len(graph.words), part)
        }
        compare(
            "`ceq`",
            f"{len(part):,} explanations",
            partial(ceq, graph, part, part["explanation"]),
            peers,
        )
    for part in (facts[:100], facts):
        texts = list(part["effect"]), list(part["explanation"])
        peers = {"sacreBLEU and RapidFuzz": partial(score_plainly, *texts)}
        compare(
            "`score_explanations`",
            f"{len(part):,} explanations",
            partial(score_explanations, *texts),
            peers,
        )


if __name__ == "__main__":
    section(__doc__)
    ecare = datasets.load("e-care")
    explanations = ecare["explanation_train"].sample(frac=1, random_state=6)
    choosing(ecare["reasoning_train"].sample(400, random_state=6))
    explaining(explanations)
    scoring(explanations)
