"""NWGM and TDE

The authors' code is not packaged, so each call stands beside a few lines of PyTorch that follow the papers' equations, on the same weights, and check no input. The plain classifier has the same folds, strengths and steps of SGD. Its accuracy and ours are on balanced test classes.

`nwgm` and `frontdoor_sum` are the same matrix products as their plain versions, with checks of the prior and for NaN on top. The layers' checks likewise show on 200 rows. `TDEClassifier` spends its time in the steps of SGD that both sides take, and its loop also records losses and can resume.
"""

import math
from functools import partial

import numpy as np
import torch
from sklearn.model_selection import StratifiedKFold
from timing import compare, section
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from causalnb import (
    AdjustedHead,
    ConfounderDictionary,
    DeconfoundedHead,
    TDEClassifier,
    frontdoor_sum,
    nwgm,
)
from causalnb.worlds.pictures import Clouds, long_tail_counts

WIDTH, STRATA, CLASSES, STEPS = 384, 24, 40, 150


@torch.no_grad()
def time_sums(rows: int) -> None:
    logits, prior = torch.randn(rows, STRATA, CLASSES), torch.randn(STRATA).softmax(0)
    compare(
        "`nwgm`",
        f"{rows:,} rows, {STRATA} strata, {CLASSES} classes",
        lambda: nwgm(logits, prior),
        {
            "einsum": lambda: torch.einsum("nsc,s->nc", logits, prior).softmax(-1),
            "a weighted sum": lambda: (prior[:, None] * logits).sum(1).softmax(-1),
            "a matrix product": lambda: (prior @ logits).softmax(-1),
        },
    )
    mediator, shared = torch.randn(rows, 12).softmax(-1), torch.randn(12, STRATA, CLASSES)
    compare(
        "`frontdoor_sum`",
        f"{rows:,} rows, 12 values of the mediator",
        lambda: frontdoor_sum(mediator, shared, prior),
        {"two matrix products": lambda: mediator @ (prior @ shared.softmax(-1))},
    )


def plain_dictionary(layer: ConfounderDictionary, features: Tensor, strata: Tensor) -> Tensor:
    sizes = strata.bincount()
    entries = torch.zeros(STRATA, WIDTH).index_add_(0, strata, features) / sizes[:, None]
    scores = layer.query(features) @ layer.key(entries).T / math.sqrt(WIDTH)
    return (scores.softmax(-1) * sizes / len(strata)) @ entries


def plain_tde(weight: Tensor, features: Tensor, direction: Tensor, alpha: float) -> Tensor:
    grouped = normalize(features.view(len(features), 2, -1), dim=-1)
    if alpha:
        unit = normalize(direction.view(2, -1), dim=-1)
        grouped = grouped - alpha * (grouped * unit).sum(-1, keepdim=True) * unit
    scaled = 8 * weight / (weight.norm(dim=-1, keepdim=True) + 1 / 32)
    return grouped.flatten(1) @ scaled.flatten(1).T


@torch.no_grad()
def time_layers(rows: int) -> None:
    features, strata = torch.randn(rows, WIDTH) + 1, torch.randperm(rows) % STRATA
    given = f"{rows:,} rows of {WIDTH}"
    layer = ConfounderDictionary.from_features(features, strata, WIDTH)

    def build_and_read() -> Tensor:
        layer.entries = ConfounderDictionary.from_features(features, strata).entries
        return layer(features)

    plain = {"index_add, then attention": partial(plain_dictionary, layer, features, strata)}
    compare("`ConfounderDictionary`, built and read", given, build_and_read, plain)

    head = AdjustedHead(WIDTH, torch.randperm(rows) % CLASSES, strata)

    def every_stratum() -> Tensor:
        return head.prior @ (head.from_input(features)[:, None] + head.from_stratum).softmax(-1)

    ours = partial(head.intervene, features)
    compare("`AdjustedHead.intervene`", given, ours, {"a softmax for each stratum": every_stratum})

    tde = DeconfoundedHead(WIDTH, CLASSES)
    tde(features)
    plain = {"the equation": partial(plain_tde, tde.weight, features, tde.direction, 1.0)}
    compare("`DeconfoundedHead`, evaluating", given, partial(tde.eval(), features), plain)


def plain_head(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    width, batches = features.shape[1], math.ceil(len(labels) / 256)
    weight = nn.Parameter((2 * torch.rand(CLASSES, 2, width // 2) - 1) / width**0.5)
    direction, epochs = torch.zeros(width), max(10, math.ceil(STEPS / batches))
    optimizer = torch.optim.SGD([weight], 1.0, 0.9, weight_decay=1e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * batches)
    for _ in range(epochs):
        for rows in torch.randperm(len(labels)).tensor_split(batches):
            batch = features[rows]
            direction = 0.9 * direction + batch.mean(0)
            optimizer.zero_grad()
            cross_entropy(plain_tde(weight, batch, direction, 0), labels[rows]).backward()
            optimizer.step()
            schedule.step()
    return weight.detach(), direction


def plain_classifier(features: Tensor, labels: Tensor, test: Tensor) -> Tensor:
    strengths, scores, share = np.linspace(0, 3, 13), np.zeros(13), 1 / labels.bincount()[labels]
    for known, held in StratifiedKFold(3).split(features, labels):
        (weight, direction), other = plain_head(features[known], labels[known]), features[held]
        for number, alpha in enumerate(strengths):
            right = plain_tde(weight, other, direction, alpha).argmax(1) == labels[held]
            scores[number] += float(right.float() @ share[held])
    weight, direction = plain_head(features, labels)
    return plain_tde(weight, test, direction, strengths[scores.argmax()]).argmax(1)


def time_classifier(largest: int) -> None:
    clouds = Clouds(CLASSES)
    features, labels = clouds.sample(long_tail_counts(CLASSES, largest, 30))
    test, truth = clouds.sample(np.full(CLASSES, 100))
    tensors = torch.tensor(features).float(), torch.tensor(labels), torch.tensor(test).float()
    compare(
        "`TDEClassifier`, fit and predict",
        f"{len(labels):,} rows of {features.shape[1]}, {CLASSES} classes",
        lambda: TDEClassifier(steps=STEPS, device="cpu").fit(features, labels).predict(test),
        {"a PyTorch loop": lambda: plain_classifier(*tensors).numpy()},
        lambda ours, plain: f"{np.mean(ours == truth):.1%} right; {np.mean(plain == truth):.1%}",
        warm_up=largest < 1000,
    )


if __name__ == "__main__":
    torch.manual_seed(41)
    section(__doc__)
    for time_calls in (time_sums, time_layers):
        for rows in (200, 20_000):
            time_calls(rows)
    time_classifier(120)
    time_classifier(4000)
