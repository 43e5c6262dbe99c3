"""Cause-effect spans

The plain tagger is torch's LSTM and pytorch-crf over the same frozen MiniLM, with the same precision, widths, steps and batch size. It too encodes each sentence once, and shares our conversions between pairs and tags. For the larger fit it is timed on a fifth of the sentences and steps. The search tries sets of arrows from the smallest up. The regular expression cuts each sentence once, at the first of the same connectives, and shares `stance`. The plain scores check no offsets, and match overlapping pairs greedily.

Prediction is under 2x because both sides run the same encoder, and pairing two spans because it costs a few array operations where the search has nothing to try. The rules and the scores do more than their plain versions: they rule out denials and other senses, follow chains and lists, and check every offset.
"""

import gc
import importlib
import re
import sys
from collections import Counter
from functools import partial
from io import BytesIO
from itertools import combinations, cycle, islice, product

import networkx as nx
import numpy as np
import pandas as pd
import torch
import transformers
from matplotlib import pyplot as plt
from peers import peer_python
from timing import compare, gap, measure, row, same, section
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence, pad_sequence

from causalnb import (
    CauseEffectTagger,
    Span,
    claim_graph,
    connective_pairs,
    draw_claims,
    extract_claims,
    pair_scores,
)
from causalnb.core.devices import seeded
from causalnb.core.models import load_model
from causalnb.language.connectives import CAUSE_FIRST, EFFECT_FIRST
from causalnb.language.crf import CRF, best_path
from causalnb.language.spans import cut_words, from_bio, to_bio
from causalnb.text.cause_effect_spans import to_pairs, to_roles
from causalnb.text.claim_graphs import wording
from causalnb.text.claim_inputs import Link, check_pairs, touch
from causalnb.text.claims import stance
from causalnb.text.embeddings import ENGLISH_MODEL
from causalnb.worlds.incidents import write_claims

TAGS = ["O", *(f"{side}-{role}" for role in ("both", "cause", "effect") for side in "BI")]
BATCH = 16
PHRASES = "|".join(sorted(CAUSE_FIRST + EFFECT_FIRST, key=len, reverse=True))
CONNECTIVE = re.compile(rf"(?i)\b(?:{PHRASES})\b")


def fields(peer, count, longest):
    lengths = np.random.default_rng(5).integers(longest // 2, longest + 1, count).tolist()
    with seeded(5):
        ours, theirs, logits = CRF(7), peer(7, True), torch.randn(sum(lengths), 7)
    steps = ours.transitions().detach()
    ends = {"start_transitions": steps[0], "end_transitions": torch.zeros(7)}
    theirs.load_state_dict(ends | {"transitions": steps})
    tags = (decode := partial(best_path, logits.numpy(), lengths, steps.numpy()))()
    padded, true = (pad_sequence(x.split(lengths), True) for x in (logits, torch.tensor(tags)))
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    given = f"{count:,} texts of up to {longest} words"
    peers = {"pytorch-crf": partial(theirs.decode, padded, mask)}
    compare("Viterbi", given, decode, peers, lambda a, b: same(a, np.concatenate(b)))

    def trained(loss):
        loss.backward()
        return loss.item()

    logits.requires_grad_(), padded.requires_grad_()
    peers = {"pytorch-crf": lambda: trained(-theirs(padded, true, mask, "token_mean"))}
    compare(
        "CRF loss and gradient", given, lambda: trained(ours.loss(logits, tags, lengths)), peers
    )


class PlainTagger(nn.Module):
    def __init__(self, peer):
        super().__init__()
        self.lstm, self.crf = nn.LSTM(128, 128, bidirectional=True), peer(7, True)
        self.into = nn.Sequential(nn.Linear(384, 128), nn.Dropout(0.4))
        self.out = nn.Sequential(nn.Dropout(0.4), nn.Linear(256, 7))

    @torch.no_grad()
    def read(self, texts):
        network, tokenizer = load_model(ENGLISH_MODEL, "text", "cpu")
        for start in range(0, len(texts), 32):
            part = texts[start : start + 32]
            words = [[text[a:b] for a, b in cut_words(text)] for text in part]
            batch = tokenizer(words, is_split_into_words=True, padding=True, return_tensors="pt")
            layers = network(**batch, output_hidden_states=True).hidden_states
            for i, states in enumerate(torch.stack(layers).mean(0).float()):
                owners = batch.word_ids(i)
                yield states[[owners.index(word) for word in range(len(words[i]))]]

    def forward(self, states):
        packed = pack_sequence(states, enforce_sorted=False)
        read = self.lstm(packed._replace(data=self.into(packed.data)))[0]
        padded, lengths = pad_packed_sequence(read, True)
        return self.out(padded), torch.arange(padded.shape[1]) < lengths[:, None]

    def fit(self, texts, pairs, steps):
        states, roles = list(self.read(texts)), map(to_roles, check_pairs(texts, pairs))
        bio = (
            to_bio(cut_words(text), spans) for text, (spans, _) in zip(texts, roles, strict=True)
        )
        tags = [torch.tensor(list(map(TAGS.index, row))) for row in bio]
        optimizer = torch.optim.AdamW(self.parameters(), 3e-3, fused=True)
        for rows in islice(cycle(torch.randperm(len(texts)).split(BATCH)), steps):
            logits, mask = self([states[row] for row in rows])
            true = pad_sequence([tags[row] for row in rows], True)
            (-self.crf(logits, true, mask, "token_mean")).backward()
            optimizer.step()
            optimizer.zero_grad()
        return self.eval()

    @torch.no_grad()
    def predict(self, texts):
        states = list(self.read(texts))
        batches = (states[start : start + 256] for start in range(0, len(texts), 256))
        paths = (path for batch in batches for path in self.crf.decode(*self(batch)))
        return [
            to_pairs(text, from_bio(cut_words(text), [TAGS[tag] for tag in path]))
            for text, path in zip(texts, paths, strict=True)
        ]


def claims(rows, seed, **options):
    table = write_claims(3 * rows, seed, **options).drop_duplicates("text")[:rows]
    return table["text"].tolist(), table["pairs"].tolist()


def pair_f1(texts, gold, *found, level="exact pairs"):
    scores = (f"{pair_scores(texts, gold, rows).loc[level, 'f1']:.2f}" for rows in found)
    return f"F1 of {level} {' against '.join(scores)}"


def fits(peer, rows, steps, part):
    (texts, pairs), (new, gold) = claims(rows, 31), claims(200, 32, familiar=False)
    tagger = CauseEffectTagger(ENGLISH_MODEL, passes=1, min_steps=steps, device="cpu")
    ours = measure(partial(tagger.fit, texts, pairs), warm_up=False)
    with seeded(0):
        fit = partial(PlainTagger(peer).fit, texts[::part], pairs[::part], steps // part)
        theirs = measure(fit, warm_up=False).scaled(part)
    both = [tagger, theirs.result] if part == 1 else [tagger]
    note = pair_f1(new, gold, *(each.predict(new) for each in both))
    given = f"{len(texts):,} sentences, {steps} steps"
    row("`CauseEffectTagger`.fit", given, ours, "plain tagger", theirs, note)
    return both


def predictions(ours, theirs, rows):
    texts, gold = claims(rows, 33, familiar=False)
    compare(
        "`CauseEffectTagger`.predict",
        f"{len(texts):,} sentences",
        partial(ours.predict, texts),
        {"plain tagger": partial(theirs.predict, texts)},
        partial(pair_f1, texts, gold),
        warm_up=rows < 100,
    )


def search(spans):
    causes, effects = ([s[:2] for s in spans if s.label == role] for role in ("cause", "effect"))
    for size in range(max(len(causes), len(effects)), len(spans)):
        sets = combinations(product(causes, effects), size)
        if covers := [s for s in sets if len({end for arrow in s for end in arrow}) == len(spans)]:
            return sorted(min(covers, key=lambda s: sum(abs(c[0] - e[0]) for c, e in s)))


def pairing(count):
    text = "ice got mud, and " * count
    starts = range(0, len(text), len(text) // count)
    spans = [s for a in starts for s in (Span(a, a + 3, "cause"), Span(a + 8, a + 11, "effect"))]
    peers = {"search": partial(search, spans)}
    compare("pairing", f"{len(spans)} spans", partial(to_pairs, text, spans), peers, same)


def plain_links(text):
    for sentence in re.finditer(r"[^.!?\s][^.!?]*", text):
        if found := CONNECTIVE.search(text, *sentence.span()):
            sides = (sentence.start(), found.start() - 1), (found.end() + 1, sentence.end())
            if all(start < end for start, end in sides):
                yield sentence, Link(*sides[:: 1 if found[0].lower() in CAUSE_FIRST else -1])


def plain_claims(texts):
    rows = [
        (
            name,
            *(text[a:b] for a, b in link),
            stance(s[0], link.moved(-s.start())),
            *link.cause,
            *link.effect,
            s[0],
        )
        for name, text in enumerate(texts)
        for s, link in plain_links(text)
    ]
    return pd.DataFrame(rows)


def rules(texts, gold):
    compare(
        "`connective_pairs`",
        given := f"{len(texts):,} sentences",
        partial(connective_pairs, texts),
        {"regular expression": lambda: [[link for _, link in plain_links(t)] for t in texts]},
        partial(pair_f1, texts, gold, level="overlapping pairs"),
        warm_up=False,
    )
    documents = [" ".join(texts[start : start + 25]) for start in range(0, len(texts), 25)]
    compare(
        "`extract_claims`",
        f"{given} in {len(documents):,} documents",
        partial(extract_claims, documents),
        {"regular expression": partial(plain_claims, documents)},
        lambda a, b: f"{len(a):,} claims against {len(b):,}, of {sum(map(len, gold)):,}",
        warm_up=False,
    )


def plain_scores(texts, gold, predicted):
    counts = []
    for text, true, found in zip(texts, map(set, gold), map(set, predicted), strict=True):
        words, left = [word.span() for word in re.finditer(r"\w+|\S", text)], sorted(true)
        for link in found:
            if near := [other for other in left if all(map(touch, link, other))]:
                left.remove(near[0])
        levels = [(len(true & found), len(found), len(true))]
        levels.append((len(true) - len(left), len(found), len(true)))
        for side in (0, 1):
            ranges = ([link[side] for link in links] for links in (found, true))
            one, other = (
                {w for a, b in each for w in words if w[0] < b and a < w[1]} for each in ranges
            )
            levels.append((len(one & other), len(one), len(other)))
        counts.append(
            [*levels, (bool(found and true), bool(found), bool(true)), (found == true, 1, 1)]
        )
    right, found, true = np.sum(counts, 0).T
    return pd.DataFrame(
        {"precision": right / found, "recall": right / true, "f1": 2 * right / (found + true)}
    )


def plain_graph(table):
    kept = table[table["stance"].isin(["asserted", "hedged"])]
    spans, names = Counter([*kept["cause"].tolist(), *kept["effect"].tolist()]), {}
    node = {s: names.setdefault(key, s) for s, _ in spans.most_common() if (key := wording(s))}
    ends = kept.assign(
        source=kept["cause"].map(node), target=kept["effect"].map(node), row=kept.index
    )
    edges = ends[ends["source"] != ends["target"]].groupby(["source", "target"], as_index=False)
    edges = edges.agg(weight=("row", "size"), documents=("document", "nunique"), rows=("row", list))
    return nx.from_pandas_edgelist(edges, edge_attr=True, create_using=nx.DiGraph)


def scores_and_graphs(texts, gold):
    found, table = connective_pairs(texts, "phrase"), extract_claims(texts, pairs=gold)
    compare(
        "`pair_scores`",
        f"{len(texts):,} sentences",
        partial(pair_scores, texts, gold, found),
        {"sets": partial(plain_scores, texts, gold, found)},
        lambda a, b: gap(a.iloc[:, :3], b),
        warm_up=False,
    )
    compare(
        "`claim_graph`",
        f"{len(table):,} claims",
        partial(claim_graph, table),
        {"pandas": partial(plain_graph, table)},
        lambda *graphs: same(*(sorted(w for *_, w in g.edges(data="weight")) for g in graphs)),
    )
    graph = claim_graph(table)

    def draw():
        (axes := draw_claims(graph)).figure.savefig(BytesIO(), format="png")
        plt.close(axes.figure)

    row("`draw_claims`", f"15 of {len(graph.edges):,} links, as PNG", measure(draw), "", None, "")


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    # pytorch-crf is one file with no requirements, so it runs on our own torch.
    sys.path += map(str, peer_python(["pytorch-crf==0.7.2"]).parents[1].glob("lib/*/site-packages"))
    peer = importlib.import_module("torchcrf").CRF
    gc.freeze()  # or a sweep of torch's objects is charged to whichever call it falls in
    section(__doc__)
    for count, longest in [(16, 30), (16, 120), (2000, 30)]:
        fields(peer, count, longest)
    CauseEffectTagger(ENGLISH_MODEL, passes=1, min_steps=1, device="cpu").fit(*claims(9, 0))
    taggers = fits(peer, 400, 200, 1)
    fits(peer, 4000, 500, 5)
    for rows in (10, 2000):
        predictions(*taggers, rows)
    for count in (1, 5):
        pairing(count)
    for corpus in (claims(50, 34), claims(10_000, 35)):
        rules(*corpus)
        scores_and_graphs(*corpus)
