"""Concept extraction

KPCE has no package. The plain extractor fine-tunes the whole of the same encoder for two epochs, with two linear pointers, the true topic as its prompt and the same search for a threshold. On the large inputs it is run on a tenth of the texts and scaled up, so its F1 is that of the smaller fit. The plain topics call `SpectralClustering` for each number of topics. The plain scores are loops over sets of case-folded concepts, and the plain patterns are two regular expressions, for English only.

A small fit trains its pointers for 200 steps, and the plain version for a dozen. `hearst_concepts` tries seven patterns to the plain two. `predict` and `read_entries` spend most of their time in the encoder, which both sides run once over the same tokens. On a hundred entities the scores take about a millisecond, most of it in building SciPy's and pandas's tables.
"""

import copy
import re
from collections import Counter
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib import pyplot as plt
from sklearn.cluster import SpectralClustering
from sklearn.metrics import adjusted_rand_score, silhouette_score
from timing import compare, gap, measure, row, section

from causalnb import (
    ConceptExtractor,
    bias_rates,
    concept_scores,
    find_topics,
    hearst_concepts,
    new_concept_scores,
    plot_bias,
    read_entries,
)
from causalnb.core.devices import mixed_precision
from causalnb.core.models import load_model
from causalnb.worlds.encyclopedia import encyclopedia_world, write_entries

MODEL, CPU = "sentence-transformers/all-MiniLM-L6-v2", torch.device("cpu")
WORLD = encyclopedia_world()


class Plain:
    def __init__(self) -> None:
        network, self.tokenizer = load_model(MODEL, "text", CPU, torch.float32)
        self.network, self.head = copy.deepcopy(network), torch.nn.Linear(384, 2)

    def pointers(self, table: pd.DataFrame) -> tuple[Any, torch.Tensor]:
        prompts = (table["topic"] + ": " + table["entity"]).tolist()
        batch = self.tokenizer(prompts, list(table["text"]), padding=True, return_tensors="pt")
        with mixed_precision(CPU):
            logits = self.head(self.network(**batch).last_hidden_state).float()
        return batch, logits.masked_fill(batch["token_type_ids"][..., None] == 0, -1e9).log_softmax(
            1
        )

    def fit(self, table: pd.DataFrame) -> None:
        held, rest = table[: len(table) * 15 // 100], table[len(table) * 15 // 100 :]
        groups = [
            {"params": self.network.parameters()},
            {"params": self.head.parameters(), "lr": 3e-3},
        ]
        optimizer = torch.optim.AdamW(groups, 1.5e-4, fused=True)
        for start in 2 * list(range(0, len(rest), 16)):
            part = rest[start : start + 16]
            batch, logs = self.pointers(part)
            losses = []
            for place, entry in enumerate(part.itertuples()):
                for concept in entry.concepts:
                    at = entry.text.index(concept)
                    first, last = (
                        batch.char_to_token(place, c, 1) for c in (at, at + len(concept) - 1)
                    )
                    losses.append(-logs[place, first, 0] - logs[place, last, 1])
            torch.stack(losses).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        spans = self.spans(held)
        self.threshold = max(
            np.arange(2, 61) / 100,
            key=lambda least: concept_scores(held["concepts"], above(spans, least))["f1"],
        )

    @torch.no_grad()
    def spans(self, table: pd.DataFrame) -> list[dict[str, float]]:
        found = []
        for start in range(0, len(table), 32):
            batch, logs = self.pointers(part := table[start : start + 32])
            joint = (logs[:, :, None, 0] + logs[:, None, :, 1]).exp().triu()
            for text, encoding, chances in zip(part["text"], batch.encodings, joint, strict=True):
                offsets, pairs = encoding.offsets, (chances > 0.02).nonzero().tolist()
                named = {
                    text[offsets[i][0] : offsets[j][1]]: float(chances[i, j]) for i, j in pairs
                }
                found.append({name: chance for name, chance in named.items() if name.strip()})
        return found


def above(spans: list[dict[str, float]], least: float) -> list[list[str]]:
    return [[name for name, chance in each.items() if chance >= least] for each in spans]


def plain_topics(taxonomy: list[list[str]]) -> dict[str, int]:
    members: dict[str, set[int]] = {}
    for entity, concepts in enumerate(taxonomy):
        for concept in concepts:
            members.setdefault(concept, set()).add(entity)
    names = sorted(members, key=lambda name: -len(members[name]))[:100]
    sets = [members[name] for name in names]
    overlap = np.array([[len(a & b) / min(len(a), len(b)) for b in sets] for a in sets])
    tried = [
        SpectralClustering(k, affinity="precomputed", random_state=0).fit_predict(overlap + 1e-3)
        for k in range(3, 31)
    ]
    best = max(
        tried, key=lambda labels: silhouette_score(1 - overlap, labels, metric="precomputed")
    )
    return dict(zip(names, best, strict=True))


def f1_scores(true, *answers):
    return "F1 {:.2f} and {:.2f}".format(*(concept_scores(true, each)["f1"] for each in answers))


def extractors(size, test, share):
    table, plain = write_entries(WORLD, size, 61), Plain()
    extractor, given = ConceptExtractor(MODEL, device=CPU), (table["text"], table["concepts"])
    fit = measure(partial(extractor.fit, *given, entities=table["entity"]), warm_up=False)
    plain_fit = measure(partial(plain.fit, table[: size // share]), warm_up=False)
    part = test[: len(test) // share]
    ours = measure(partial(extractor.predict, test["text"], entities=test["entity"]), warm_up=False)
    theirs = measure(lambda: above(plain.spans(part), plain.threshold), warm_up=False)
    f1 = f1_scores(part["concepts"], ours.result[: len(part)], theirs.result)
    row("`ConceptExtractor`, fit", f"{size:,} texts", fit, "plain", plain_fit.scaled(share), f1)
    given = f"{len(test):,} texts"
    row("`ConceptExtractor`, predict", given, ours, "plain", theirs.scaled(share), f1)


@torch.no_grad()
def plain_states(texts):
    (network, tokenizer), found = load_model(MODEL, "text", CPU), []
    for start in range(0, len(texts), 32):
        batch = tokenizer(texts[start : start + 32], padding=True, return_tensors="pt")
        layers = network(**batch, output_hidden_states=True).hidden_states
        for states, encoding in zip(
            torch.stack(layers).float().mean(0), batch.encodings, strict=True
        ):
            words = torch.tensor([0 if word is None else word + 1 for word in encoding.word_ids])
            sums = torch.zeros(words.max() + 1, 384).index_add(0, words, states)[1:]
            found.append(torch.nn.functional.layer_norm(sums, [384]))
    return found


def cosine(readings, states):
    ours = torch.cat([reading.states for reading in readings]).float()
    return f"least cosine {torch.cosine_similarity(ours, torch.cat(states)).min():.3f}"


def plain_patterns(texts, entities):
    stops = "a|an|the|of|in|on|at|by|for|from|to|with|that|which|who|whose|and|or|is|was"
    phrase = rf"((?: (?!(?:{stops})\b)[\w-]+)+)"
    defines, found = re.compile(rf"\b(?:is|was|are|were) (?:an?|the){phrase}", re.I), []
    for text, entity in zip(texts, entities, strict=True):
        phrases = defines.findall(text)[:1]
        phrases += re.findall(rf"{re.escape(entity)}(?:, an?|,? and other){phrase}", text, re.I)
        found.append([each.strip() for each in phrases] + [each.split()[-1] for each in phrases])
    return found


def folded(lists):
    return [{" ".join(concept.casefold().split()) for concept in each} for each in lists]


def plain_scores(true, found):
    true, found = folded(true), folded(found)
    right = sum(len(a & b) for a, b in zip(true, found, strict=True))
    precision, recall = right / sum(map(len, found)), right / sum(map(len, true))
    return pd.Series([precision, recall, 2 * precision * recall / (precision + recall)])


def plain_bias(true, found):
    true, found, sizes, wrong = folded(true), folded(found), Counter(), Counter()
    counts = Counter(concept for each in true for concept in each)
    names = sorted(counts, key=lambda name: (-counts[name], name))[:15]
    for both in zip(true, found, strict=True):
        own, given = (
            {" ".join(words[i:]) for words in map(str.split, each) for i in range(len(words))}
            for each in both
        )
        sizes.update(own)
        wrong.update((a, b) for a in own for b in given - own)
    return pd.DataFrame([[wrong[a, b] / sizes[a] for b in names] for a in names], names, names)


def plain_new(systems, correct, known):
    def pairs(lists):
        return {(entity, name) for entity, each in enumerate(folded(lists)) for name in each}

    old, found, table = pairs(known), {name: pairs(each) for name, each in systems.items()}, {}
    right = pairs(correct) | old
    pool = set().union(*found.values()) & right - old
    for name, own in found.items():
        new, precision = own & pool, len(own & right) / len(own)
        recall, length = len(new) / len(pool), np.mean([len(each.split()) for _, each in new])
        table[name] = len(new), length, precision, recall, 2 / (1 / precision + 1 / recall)
    return pd.DataFrame(table).T


def taxonomy(size, seed):
    random = np.random.default_rng([size, seed])
    draws = zip(random.integers(10, size=size), random.integers(10, size=(size, 2)), strict=True)
    return [[f"t{topic} c{concept}" for concept in pair] for topic, pair in draws]


def rand_indices(topics, plain):
    scores = (
        adjusted_rand_score([name.split()[0] for name in found], list(found.values()))
        for found in (topics.of_concept, plain)
    )
    return "Rand index {:.2f} and {:.2f}".format(*scores)


def scores(size):
    true, other = taxonomy(size, 0), taxonomy(size, 1)
    found = [[a[0], b[0]] for a, b in zip(true, other, strict=True)]
    new = {"first": found, "second": other}, true, [each[1:] for each in true]
    for ours, plain, given in [
        (concept_scores, plain_scores, (true, found)),
        (bias_rates, plain_bias, (true, found)),
        (new_concept_scores, plain_new, new),
    ]:
        call, peers = f"`{ours.__name__}`", {"plain": partial(plain, *given)}
        compare(call, f"{size:,} entities", partial(ours, *given), peers, gap)


def draw(rates):
    axes = plot_bias(rates)
    axes.figure.canvas.draw()
    plt.close(axes.figure)
    return axes.images[0].get_array()


if __name__ == "__main__":
    section(__doc__)
    torch.manual_seed(0)
    entries = write_entries(WORLD, 3000, 62)
    ConceptExtractor(MODEL, epochs=1, device=CPU).fit(entries["text"][:5], entries["concepts"][:5])
    extractors(100, entries[:300], share=1)
    extractors(3000, entries, share=10)
    for part in (entries[:30], entries[:1500]):
        texts = part["text"].tolist()
        ours, peers = (
            partial(read_entries, texts, MODEL, device=CPU, cache=False),
            {"plain": partial(plain_states, texts)},
        )
        compare("`read_entries`", f"{len(part):,} texts", ours, peers, cosine, warm_up=False)
    for part in (entries[:30], entries):
        given, f1 = (part["text"], part["entity"]), partial(f1_scores, part["concepts"])
        peers = {"plain": lambda given=given: re.purge() or plain_patterns(*given)}
        compare(
            "`hearst_concepts`", f"{len(part):,} texts", partial(hearst_concepts, *given), peers, f1
        )
    for size in (2_000, 200_000):
        lists = taxonomy(size, 2)
        ours, peers = partial(find_topics, lists), {"plain": partial(plain_topics, lists)}
        compare(
            "`find_topics`", f"{size:,} entities", ours, peers, rand_indices, warm_up=size < 10**4
        )
    for size in (100, 30_000):
        scores(size)
    for size in (10, 100):
        rates = pd.DataFrame(np.random.default_rng(size).random((size, size)))
        drawn = measure(partial(draw, rates), warm_up=size < 50)
        row("`plot_bias`", f"{size} concepts", drawn, "", None, gap(drawn.result, rates))
