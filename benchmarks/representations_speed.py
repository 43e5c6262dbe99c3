"""Shortcuts and invariance

The plain classifier has the same objective and steps of Adam. It takes scikit-learn's principal components, loops over environments, and finds IRM's slope by autograd. The features are 512 noisy mixtures of two clues, and accuracy is taken where the shortcut is reversed, ours first. No plain version checks its input.

A single fit spends its time in 300 steps of Adam and in the principal components, which both sides share. On 256 rows, `vrex_penalty` is a few microseconds for each operation and check. `group_accuracy`, like pandas, spends its time hashing the columns, and `occlusion_map` in the model, on the same pictures.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pandas as pd
import torch
from sklearn.decomposition import PCA
from timing import compare, section
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from causalnb import (
    InvariantClassifier,
    fit_path,
    group_accuracy,
    group_weights,
    irm_penalty,
    occlusion_map,
    vrex_penalty,
)
from causalnb.worlds.studios import studio_world

STEPS = 300
Data = tuple[np.ndarray, np.ndarray, np.ndarray]
Predictor = Callable[[np.ndarray], np.ndarray]


def studios(habits: Sequence[float], rows: int, seed: int) -> Data:
    table = pd.concat([studio_world(h).sample(rows, seed + i) for i, h in enumerate(habits)])
    clues = np.c_[table["animal"], table["place"] == "meadow"]
    noise = np.random.default_rng(seed).standard_normal((len(table), 512), np.float32)
    features = (clues @ np.random.default_rng(0).normal(size=(2, 512))).astype(np.float32) + noise
    return features, table["country"].to_numpy(), np.arange(len(table)) // rows


def plain_penalty(name: str, parts: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """The risks and the penalty, from each environment's logits and labels."""
    if name == "vrex":
        risks = torch.stack([cross_entropy(*part) for part in parts])
        return risks, risks.var(correction=0)
    scale = torch.ones((), requires_grad=True)
    risks = [cross_entropy(scale * logits, labels) for logits, labels in parts]
    slopes = [torch.autograd.grad(risk, scale, create_graph=True)[0] for risk in risks]
    return torch.stack(risks), torch.stack(slopes).square().mean()


def plain_version(data: Data, penalty: str, strengths: Sequence[float]) -> list[Predictor]:
    features, labels, environments = data
    pca = PCA(32, whiten=True, random_state=0)
    inputs, shares = pca.fit_transform(features), torch.tensor(pca.explained_variance_ratio_)
    parts = [
        (torch.tensor(inputs[environments == e]), torch.tensor(labels[environments == e]))
        for e in np.unique(environments)
    ]

    def fit(strength: float) -> Predictor:
        head = nn.Linear(32, 2)
        optimizer = torch.optim.Adam(head.parameters(), 0.05, (0.9, 0.99))
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
        for step in range(STEPS):
            risks, excess = plain_penalty(penalty, [(head(x), y) for x, y in parts])
            loss = risks.mean() + 1e-3 / 2 * (head.weight**2 / shares).sum()
            optimizer.zero_grad()
            (loss + strength ** min(1, 2 * step / STEPS) * excess).backward()
            optimizer.step()
            schedule.step()
        return lambda new: head(torch.tensor(pca.transform(new))).argmax(1).numpy()

    return [fit(strength) for strength in strengths]


def ours(data: Data, penalty: str, strengths: Sequence[float]) -> list[Predictor]:
    classifier = InvariantClassifier(penalty, device="cpu")
    if len(strengths) == 1:
        return [classifier.set_params(strength=strengths[0]).fit(*data).predict]
    return [model.predict for model in fit_path(classifier, *data, strengths=strengths)]


def time_fits(call: str, rows: int, strengths: Sequence[float]) -> None:
    data, test = studios([0.95, 0.85], rows, 7), studios([0.1], 3000, 99)
    for penalty in ("irm", "vrex"):
        compare(
            f"{call}, {penalty}",
            f"{2 * rows:,} rows",
            partial(ours, data, penalty, strengths),
            {"a PyTorch loop": partial(plain_version, data, penalty, strengths)},
            lambda *fits: "; ".join(f"{np.mean(f[-1](test[0]) == test[1]):.1%}" for f in fits),
            warm_up=rows <= 1000 and len(strengths) == 1,
        )


def time_penalty(name: str, penalty: Callable[..., Tensor], rows: int) -> None:
    logits = torch.randn(rows, 10, requires_grad=True)
    labels, sources = torch.randint(10, (rows,)), torch.randint(4, (rows,))

    def plain() -> Tensor:
        masks = [sources == source for source in range(4)]
        return plain_penalty(name, [(logits[mask], labels[mask]) for mask in masks])[1]

    compare(
        f"`{penalty.__name__}`, forward and back",
        f"{rows:,} rows, 4 environments",
        lambda: torch.autograd.grad(penalty(logits, labels, sources, 4), logits)[0],
        {"a loop over environments": lambda: torch.autograd.grad(plain(), logits)[0]},
    )


def plain_weights(table: pd.DataFrame) -> pd.Series:
    label, place, both = (
        table.groupby(by)["guess"].transform("size") for by in ("y", "place", ["y", "place"])
    )
    return label * place / both / len(table)


def plain_accuracy(table: pd.DataFrame) -> pd.DataFrame:
    right = table["y"] == table["guess"]
    return right.groupby([table["y"], table["place"]]).agg(["mean", "size"])


def time_groups(rows: int) -> None:
    random = np.random.default_rng(rows)
    labels, guesses = random.integers(5, size=(2, rows))
    places = random.choice(["meadow", "street", "sea"], rows)
    table = pd.DataFrame({"y": labels, "guess": guesses, "place": places})
    given = f"{rows:,} rows, contexts as text"
    weights = partial(group_weights, table["y"], table["place"])
    compare("`group_weights`", given, weights, {"pandas": partial(plain_weights, table)})
    accuracy = partial(group_accuracy, table["y"], table["guess"], table["place"])
    compare("`group_accuracy`", given, accuracy, {"pandas": partial(plain_accuracy, table)})


def plain_occlusion(score: Callable[[np.ndarray], Tensor], image: np.ndarray) -> np.ndarray:
    side = len(image) // 4
    spans = [slice(at, at + side) for at in range(0, len(image) - side + 1, side // 4)]
    windows = [(rows, columns) for rows in spans for columns in spans]
    covered = np.repeat(image[None], len(windows) + 1, 0)
    for copy, window in zip(covered[1:], windows, strict=True):
        copy[window] = 128
    scores = score(covered).numpy()
    falls, counts = np.zeros((scores.shape[1], *image.shape[:2])), np.zeros(image.shape[:2])
    for fall, window in zip(scores[0] - scores[1:], windows, strict=True):
        falls[:, window[0], window[1]] += fall[:, None, None]
        counts[window] += 1
    return falls / counts


def time_occlusion(pixels: int) -> None:
    image = np.random.default_rng(pixels).integers(256, size=(pixels, pixels, 3), dtype=np.uint8)
    layers = nn.Conv2d(3, 10, 8, 8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    network = nn.Sequential(*layers).requires_grad_(False)

    def score(images: np.ndarray) -> Tensor:
        return network(torch.from_numpy(images).permute(0, 3, 1, 2) / 255)

    compare(
        "`occlusion_map`",
        f"{pixels} pixels a side, one convolution",
        partial(occlusion_map, score, image),
        {"one batch": partial(plain_occlusion, score, image)},
    )


if __name__ == "__main__":
    torch.manual_seed(23)
    section(__doc__)
    for rows in (1000, 20_000):
        time_fits("`InvariantClassifier.fit`", rows, [1e3])
    for rows in (1000, 5000):
        time_fits("`fit_path` of 6 strengths", rows, np.logspace(0, 3, 6))
    for name, penalty in [("irm", irm_penalty), ("vrex", vrex_penalty)]:
        for rows in (256, 20_000):
            time_penalty(name, penalty, rows)
    time_groups(1000)
    time_groups(1_000_000)
    time_occlusion(64)
    time_occlusion(320)
