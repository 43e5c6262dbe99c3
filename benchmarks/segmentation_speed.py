"""Segmentation

No library offers CONTA or its walk. The walk is set beside SciPy's sparse matrices, and once beside the published way, which squares a dense matrix. Both skip absent classes, as ours does. The plain segmenter runs ResNet-18 in float32, walks with SciPy and enlarges every class's logits; it shares our two small networks and their training. Ours starts with an empty cache.

Under 2x: on a large grid, both walks are nine passes over the cells a step, and bound by the processor's cache. The segmenter's time goes on the backbone and on training its networks, which both sides share.
"""

from functools import partial
from unittest import mock

import numpy as np
import torch
from scipy import sparse
from timing import cold, compare, section
from torch.nn import functional

from causalnb import ContextSegmenter, mean_iou, random_walk
from causalnb.core.encoding import pixel_values
from causalnb.core.models import load_model
from causalnb.vision import segmentation
from causalnb.vision.mask_task import Pictures, Task, colour_boundaries
from causalnb.worlds.scene_drawing import draw_scenes
from causalnb.worlds.scenes import OBJECTS, scene_world


def transposed_transitions(boundary: np.ndarray) -> sparse.dia_array:
    height, width = boundary.shape
    passable = np.pad((1 - boundary) ** 10, 1)
    passable[passable < 1e-12] = 0

    def at(y, x):
        return passable[1 + y : 1 + y + height, 1 + x : 1 + x + width].ravel()

    moves = [(y, x) for y in (-1, 0, 1) for x in (-1, 0, 1)]
    weights = np.array(
        [np.minimum.reduce([at(0, 0), at(y, 0), at(0, x), at(y, x)]) for y, x in moves]
    )
    weights[4] = 1
    weights /= weights.sum(0)
    offsets = [y * width + x for y, x in moves]
    diagonals = [np.roll(row, offset) for row, offset in zip(weights, offsets, strict=True)]
    return sparse.dia_array((diagonals, offsets), shape=(boundary.size,) * 2)


def walk_each(seeds, boundaries, spread):
    result = np.zeros(seeds.shape, np.float32)
    for out, maps, boundary in zip(result, seeds.numpy(), boundaries.numpy(), strict=True):
        live = maps.any((1, 2))
        columns = (maps[live] * (1 - boundary)).reshape(-1, boundary.size).T
        out[live] = spread(transposed_transitions(boundary), columns).T.reshape(-1, *boundary.shape)
    return torch.from_numpy(result)


def scipy_walk(seeds, boundaries):
    def spread(matrix, columns):
        for column in columns.T:  # SciPy's diagonal format is fast for one vector at a time
            walked = column.copy()
            for _ in range(32):
                walked = matrix @ walked
            column[:] = walked
        return columns

    return walk_each(seeds, boundaries, spread)


def dense_walk(seeds, boundaries):
    def spread(matrix, columns):
        return (torch.tensor(matrix.toarray()).matrix_power(32) @ torch.tensor(columns)).numpy()

    return walk_each(seeds, boundaries, spread)


def bincount_miou(predicted, true):
    counts = sum(
        np.bincount((9 * b.astype(int) + a)[b != 255], minlength=81)
        for a, b in zip(predicted, true, strict=True)
    ).reshape(9, 9)
    return np.mean(counts.diagonal() / (counts.sum(0) + counts.sum(1) - counts.diagonal()))


def walks():
    for images, cells, name, peer in [
        (6, 28, "dense squaring", dense_walk),
        (6, 28, "SciPy", scipy_walk),
        (640, 64, "SciPy", scipy_walk),
        (100, 128, "SciPy", scipy_walk),
    ]:
        seeds = torch.rand(images, 8, cells, cells) * (torch.rand(images, 8, 1, 1) < 0.3)
        given = seeds, torch.rand(images, cells, cells) ** 8
        ours, peers = partial(random_walk, *given), {name: partial(peer, *given)}
        compare("`random_walk`", f"{images} grids of {cells}²", ours, peers)


def scenes(images, pixels, seed):
    return draw_scenes(scene_world().sample(images, seed), pixels, seed)


def scores():
    for images, pixels, copies in [(80, 72, 1), (20, 480, 50)]:
        true = scenes(images, pixels, 7).masks
        given = list(np.roll(true, 3, 2)) * copies, list(true) * copies
        ours, peers = (
            partial(mean_iou, *given),
            {"NumPy `bincount`": partial(bincount_miou, *given)},
        )
        compare("`mean_iou`", f"{images * copies:,} masks of {pixels}²", ours, peers)


@torch.no_grad()
def plain_pictures(images, model, scale=None):
    outputs = (
        model.network(batch, output_hidden_states=True)
        for batch in pixel_values(images, model).split(32)
    )
    features = torch.cat([output.hidden_states[-2] for output in outputs]).permute(0, 2, 3, 1)
    if scale is None:
        deviation, mean = torch.std_mean(features, (0, 1, 2))
        scale = torch.stack([deviation + 0.01 * deviation.mean(), mean])
    colours = functional.avg_pool2d(torch.tensor(images).permute(0, 3, 1, 2) / 255, 4)
    return Pictures((features - scale[1]) / scale[0], colours, colour_boundaries(colours), scale)


def plain_fit(images, labels, model, rounds, steps):
    pictures = plain_pictures(images, model)
    task = Task(pictures, torch.tensor(labels.to_numpy()).float(), steps=steps)
    with mock.patch.object(segmentation, "random_walk", scipy_walk):
        last = segmentation.context_loop(task, segmentation.one_round(task), rounds)[-1]

    def predict(images):
        batches = last.segmenter.in_batches(plain_pictures(images, model, pictures.scale))
        enlarged = (functional.interpolate(b, images.shape[1:3], mode="bilinear") for b in batches)
        return torch.cat([logits.max(1).indices for logits in enlarged]).numpy()

    return predict


def segmenter(model, images, new, rounds, pixels=128, steps=100):
    train, test, fitted = scenes(images, pixels, images), scenes(new, pixels, new + 1), {}
    given = train.images, train.table[list(OBJECTS)]
    ours = ContextSegmenter(rounds=rounds, pixels=pixels, steps=steps, device="cpu")

    def both_scores(*masks):
        return "mIoU {:.1%} and {:.1%}".format(*(mean_iou(each, test.masks) for each in masks))

    def fit_scores(_, predict):
        fitted["plain"] = predict
        return both_scores(cold(partial(ours.predict, test.images))(), predict(test.images))

    compare(
        f"`ContextSegmenter`: fit, `rounds={rounds}`",
        f"{images:,} images of {pixels}²",
        cold(partial(ours.fit, *given)),
        {"plain version": partial(plain_fit, *given, model, rounds, steps)},
        fit_scores,
        warm_up=False,
    )
    compare(
        "`ContextSegmenter`: predict",
        f"{new} images of {pixels}²",
        cold(partial(ours.predict, test.images)),
        {"plain version": partial(fitted["plain"], test.images)},
        both_scores,
        warm_up=False,
    )


def segmenters():
    model, few = load_model("microsoft/resnet-18", "image", "cpu", torch.float32), scenes(8, 64, 0)
    warm_up = ContextSegmenter(rounds=0, pixels=64, steps=1, device="cpu")
    cold(partial(warm_up.fit, few.images, ["a", "b"] * 4))()
    segmenter(model, 60, 10, rounds=1)
    segmenter(model, 600, 100, rounds=0)


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # or the dense products are many times slower
    torch.manual_seed(7)
    section(__doc__)
    walks()
    scores()
    segmenters()
