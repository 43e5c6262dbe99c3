"""Causal attention and captions

The authors' code is not packaged, so the plain versions are written here, on the same weights. The plain layer calls torch's attention twice, and the plain captioner calls the network for each word. The plain scorer is one pattern that lists every label; it checks no input and keeps no table. Faiss is given our sample size and number of rounds, and clusters are scored by the mean squared distance to the nearest centre, where lower is better.

In the smallest layer, most of the time is in-sample attention, which both sides share. `cluster_dictionary` is scikit-learn's k-means from a k-means++ start; Faiss starts at random points, which is quicker and gives looser clusters. A small conversion is the same k-means on both sides.
"""

import re
import tempfile
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy as np
import torch
from peers import run_peer
from sklearn.cluster import KMeans
from timing import Timing, compare, measure, row, same, section
from torch import Tensor, nn

from causalnb import (
    Captioner,
    CausalAttention,
    cluster_dictionary,
    hallucination_scores,
    with_causal_attention,
)


def plain_layer(layer: CausalAttention, query: Tensor, sample: Tensor) -> Tensor:
    others = layer.dictionary.expand(len(query), -1, -1)
    reads = [layer.attention(query, x, x, need_weights=False)[0] for x in (sample, others)]
    return torch.cat(reads, -1) @ layer.merge.T


def time_layer(batch: int, width: int, entries: int) -> None:
    attention = nn.MultiheadAttention(width, 8, batch_first=True)
    layer = CausalAttention(attention, torch.randn(entries, width))
    nn.init.normal_(layer.merge, std=width**-0.5)
    query, sample = torch.randn(batch, 20, width), torch.randn(batch, 36, width)

    def step(forward: Callable[[], Tensor]) -> Tensor:
        (output := forward()).square().mean().backward()
        return output.detach()

    compare(
        "`CausalAttention`, forward and back",
        f"batch {batch}, width {width}, {entries} entries",
        partial(step, lambda: layer(query, sample, sample, need_weights=False)[0]),
        {"a dictionary for each sample": partial(step, partial(plain_layer, layer, query, sample))},
    )


def clumps(rows: int, width: int) -> Tensor:
    return torch.randn(rows, width) + torch.randn(90, width)[torch.randint(90, (rows,))]


def spreads(features: Tensor, *dictionaries: Tensor) -> str:
    gaps = (torch.cdist(features, torch.as_tensor(one).detach()).amin(1) for one in dictionaries)
    return "; ".join(f"{gap.square().mean():.0f}" for gap in gaps)


def time_clusters(rows: int, width: int) -> None:
    features = clumps(rows, width)
    ours = measure(lambda: cluster_dictionary(features))
    with tempfile.TemporaryDirectory() as folder:
        np.save(file := Path(folder, "features.npy"), features.numpy())
        script = Path(__file__).with_name("dictionary_peer.py")
        faiss = Timing(*run_peer(["faiss-cpu==1.15.1"], script, file, 64))
    accuracy = spreads(features, ours.result, faiss.result)
    row("`cluster_dictionary`", f"{rows:,} rows of {width}", ours, "Faiss", faiss, accuracy)


def plain_conversion(model: nn.TransformerEncoder, inputs: Tensor) -> nn.Module:
    model = deepcopy(model).eval()
    for block in model.layers:
        centres = KMeans(64, max_iter=20, random_state=0).fit(inputs.flatten(0, 1)).cluster_centers_
        with torch.no_grad():
            inputs = block(inputs)
        block.self_attn = CausalAttention(block.self_attn, torch.tensor(centres))
    return model


def time_conversion(batch: int) -> None:
    block = nn.TransformerEncoderLayer(96, 4, 192, batch_first=True)
    model, features = nn.TransformerEncoder(block, 2), clumps(30 * batch, 96)
    inputs = features.view(batch, 30, 96)
    compare(
        "`with_causal_attention`",
        f"2 layers, {batch:,} sequences of 30",
        partial(with_causal_attention, model, inputs),
        {"scikit-learn's k-means at each layer": partial(plain_conversion, model, inputs)},
        lambda *models: spreads(features, *(m.layers[0].self_attn.dictionary for m in models)),
        warm_up=batch < 100,
    )


@torch.no_grad()
def plain_captions(captioner: Captioner, features: Tensor) -> list[str]:
    centre, spread = captioner.scale_
    regions, padding = (features - centre) / spread, torch.zeros(features.shape[:2], dtype=bool)
    words, state = torch.zeros(len(features), 1, dtype=torch.long), None
    while words.shape[1] <= captioner.longest_ and not (words[:, 1:] == 0).any(1).all():
        logits, state, _ = captioner.network_(regions, padding, words[:, -1:], state)
        words = torch.cat([words, logits.argmax(-1)], 1)
    rows = [[*row, 0] for row in words[:, 1:].tolist()]
    return ["".join(captioner.words_[w] for w in row[: row.index(0)]).strip() for row in rows]


def time_captions() -> None:
    kinds = np.arange(1000) % 8
    features = torch.randn(1000, 25, 256) + 2 * torch.randn(8, 1, 256)[kinds]
    texts = [" ".join(f"w{kind}x{place}" for place in range(6 + kind)) for kind in kinds]
    captioner = Captioner(None, steps=60, device="cpu").fit(features[:320], texts[:320])
    for rows in (16, 1000):
        compare(
            "`Captioner.predict`",
            f"{rows:,} pictures of 25 regions",
            partial(captioner.predict, features[:rows]),
            {"a batched loop": partial(plain_captions, captioner, features[:rows])},
            same,
        )


def three_scores(captions: list[str], objects: list[list[str]], labels: list[str]) -> list[float]:
    result = hallucination_scores(captions, objects, labels)
    return [result.chair_s, result.chair_i, result.recall]


def plain_chair(captions: list[str], objects: list[list[str]], labels: list[str]) -> list[float]:
    find = re.compile(rf"\b({'|'.join(sorted(labels, key=len, reverse=True))})s?\b").findall
    counts = []
    for text, there in zip(captions, map(set, objects), strict=True):
        named = find(text.lower())
        phantoms = sum(thing not in there for thing in named)
        counts.append([phantoms > 0, phantoms, len(there & set(named)), 1, len(named), len(there)])
    totals = np.sum(counts, 0)
    return list(totals[:3] / totals[3:])


def time_scores(rows: int) -> None:
    random = np.random.default_rng(rows)
    words = ["".join(word) for word in random.choice(list("abcdefgiklmnprtu"), (440, 6))]
    labels = words[:360] + [" ".join(words[at : at + 2]) for at in range(360, 440, 2)]
    drawn = random.choice(labels, (rows, 4)).tolist()
    captions = [f"A {a} is sitting next to two {b}s on top of a large {c}." for a, b, c, _ in drawn]
    objects = [row[number % 3 == 0 :] for number, row in enumerate(drawn)]
    compare(
        "`hallucination_scores`",
        f"{rows:,} captions, 400 labels",
        partial(three_scores, captions, objects, labels),
        {"a regular expression": partial(plain_chair, captions, objects, labels)},
    )


if __name__ == "__main__":
    torch.manual_seed(17)
    section(__doc__)
    for shape in [(32, 64, 64), (32, 128, 500), (16, 768, 500)]:
        time_layer(*shape)
    time_clusters(1500, 96)
    time_clusters(100_000, 320)
    time_conversion(16)
    time_conversion(1500)
    time_captions()
    time_scores(500)
    time_scores(50_000)
