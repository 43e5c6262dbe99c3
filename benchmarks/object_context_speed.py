"""Object context

The authors of Visual Commonsense R-CNN released no counting code, and their network needs a PyTorch 1.0 nightly, so the comparisons are plain versions. Images hold about seven boxes, with long-tailed labels. The plain counts multiply dense tables of images by labels, check no input, and return the same tables. The plain region features are ResNet-18 in float32, pooled by `grid_sample`, from JPEG files of 640 by 480 pixels; ours start with an empty cache. The plain training has the same network and rates, on all pairs within each image.

Under 2x: on a thousand images, a millisecond goes on setting up pandas and SciPy objects. With few labels, a dense product for each scene or label is as cheap as our sparse count, which pulls ahead as labels grow. Region features spend their time in the backbone's convolutions, and the losses and training in the network's matrix products, which both sides share.
"""

import io
from functools import partial

import numpy as np
import pandas as pd
import torch
from PIL import Image
from scipy.special import chdtri, xlogy
from timing import cold, compare, gap, section
from torch.nn import functional

from causalnb import (
    ConfounderDictionary,
    ContextFeatures,
    ContextNetwork,
    context_by_neighbour,
    context_by_scene,
    context_losses,
    find_colliders,
    region_features,
)
from causalnb.core.devices import seeded
from causalnb.core.encoding import pixel_values
from causalnb.core.models import load_model

MODEL = "microsoft/resnet-18"


def random_boxes(images, labels):
    """Labels depend on the scene, and the last is a common effect of the first two."""
    random = np.random.default_rng(images)
    image = np.repeat(np.arange(images), random.geometric(1 / 7, images))
    scene = (random.zipf(1.2, images) % 12)[image]
    label = (random.zipf(1.7, len(image)) + scene * (labels // 12)) % (labels - 3) + 2
    causes = random.random((2, images)) < 0.3
    planted = [np.flatnonzero(holds) for holds in (*causes, causes.any(0))]
    label = np.concatenate([label, np.repeat([0, 1, labels - 1], list(map(len, planted)))])
    scene = pd.Series(scene).groupby(image).first().to_numpy()
    image = np.concatenate([image, *planted])
    near, far = random.uniform(0, 240, (2, len(image))), random.uniform(260, 480, (2, len(image)))
    corners = dict(zip(["left", "top", "right", "bottom"], [*near, *far], strict=True))
    boxes = pd.DataFrame({"image": image, "label": label, "scene": scene[image], **corners})
    return boxes.sort_values("image", kind="stable", ignore_index=True)


def presence(boxes):
    (image, _), (label, names) = (pd.factorize(boxes[c], sort=True) for c in ["image", "label"])
    present = np.zeros((image.max() + 1, len(names)), np.float32)
    present[image, label] = 1
    return present, image, names


def tables(names, dropped, *arrays):
    return [*(pd.DataFrame(array, names, names) for array in arrays), pd.Series(dropped, names)]


def plain_by_neighbour(boxes):
    present, _, names = presence(boxes)
    kinds, found = present.sum(1), []
    prior = (kinds - 1) * (kinds - 2) @ present
    for x, holds in enumerate(present.T > 0):
        part = present[holds]
        part[:, x] = 0
        counts = part.T @ part
        together = counts.diagonal().copy()
        np.fill_diagonal(counts, 0)
        trials = counts.sum(0)
        weights = prior * (trials > 0)
        found.append([counts @ (weights / trials.clip(1)) / weights.sum(), trials, together])
    do, trials, together = np.swapaxes(found, 0, 1)
    dropped = (trials == 0) @ prior / prior.sum()
    return tables(names, dropped, do, trials / trials.sum(1)[:, None], together)


def plain_by_scene(boxes):
    present, image, names = presence(boxes)
    scene = np.zeros(len(present), int)
    scene[image] = pd.factorize(boxes["scene"])[0]
    parts = (present[scene == z] for z in range(scene.max() + 1))
    counts = np.array([part.T @ part for part in parts])
    trials, together = counts.diagonal(0, 1, 2), counts.sum(0)
    weights = np.bincount(scene)[:, None] / len(scene) * (trials > 0)
    do = np.einsum("zx,zxy->xy", weights / trials.clip(1) / weights.sum(0), counts)
    return tables(names, 1 - weights.sum(0), do, together / trials.sum(0)[:, None], together)


def signed_g(together, images):
    each = together.diagonal()
    only = each[:, None] - together
    cells = sum(xlogy(n, n) for n in (together, only, only.T, images - only - each, images))
    margins = xlogy(each, each) + xlogy(images - each, images - each)
    sign = np.sign(images * together - np.outer(each, each))
    return 2 * sign * (cells - margins - margins[:, None])


def plain_colliders(boxes):
    present, _, names = presence(boxes)
    (images, kinds), together = present.shape, (present.T @ present).astype(float)
    dependence, found = signed_g(together, images), []
    np.fill_diagonal(dependence, 0)
    needed = chdtri(2, 0.02 / (kinds * (kinds - 1) * (kinds - 2)))
    for z, holds in enumerate(present.T > 0):
        linked = np.flatnonzero(dependence[z] > chdtri(1, 0.01))
        part, block = present[holds][:, linked], np.ix_(linked, linked)
        with_z = (part.T @ part).astype(float)
        inside = signed_g(with_z, len(part))
        outside = signed_g(together[block] - with_z, images - len(part))
        gain = abs(inside) + abs(outside) - abs(dependence[block])
        for x, y in np.argwhere(np.triu((inside < -needed) & (gain > needed), 1)):
            found.append((names[linked[x]], names[linked[y]], names[z], gain[x, y]))
    return pd.DataFrame(found, columns=["first", "second", "collider", "gain"])


def same_do(ours, theirs):
    return gap(ours.do.fillna(theirs[0]), theirs[0])


def same_triples(*found):
    ours, theirs = (set(map(tuple, table.to_numpy()[:, :3])) for table in found)
    return f"{len(ours & theirs)} of {len(ours | theirs)} triples in both"


def counting():
    for function, options, name, plain, accuracy in [
        (context_by_neighbour, [], "a product for each centre", plain_by_neighbour, same_do),
        (context_by_scene, ["scene"], "a product for each scene", plain_by_scene, same_do),
        (find_colliders, [], "a product for each label", plain_colliders, same_triples),
    ]:
        for images, labels in [(1_200, 24), (120_000, 80), (25_000, 600)]:
            boxes = random_boxes(images, labels)
            ours, peers = partial(function, boxes, *options), {name: partial(plain, boxes)}
            given = f"{images:,} images, {labels} labels"
            compare(f"`{function.__name__}`", given, ours, peers, accuracy)


@torch.no_grad()
def by_sampling(files, boxes, model):
    """RoIAlign with 14 by 14 points, then their mean."""
    pictures = [Image.open(io.BytesIO(file)).resize((224, 224), Image.BILINEAR) for file in files]
    batches = pixel_values(np.stack(pictures), model).split(32)
    maps = torch.cat([model.network(batch).last_hidden_state for batch in batches])
    steps, pooled = (torch.arange(14) + 0.5) / 14, []
    shares = torch.tensor(boxes.iloc[:, -4:].to_numpy() / [640, 480, 640, 480]).float()
    for image, rows in boxes.groupby("image").indices.items():
        near, far = shares[rows].split(2, 1)
        points = near[:, None] + (far - near)[:, None] * torch.cartesian_prod(steps, steps)
        samples = functional.grid_sample(
            maps[image][None], 2 * points[None] - 1, padding_mode="border", align_corners=False
        )
        pooled.append(samples[0].mean(-1).T)
    return torch.cat(pooled).numpy()


def photograph(seed):
    colours = np.random.default_rng(seed).integers(256, size=(30, 40, 3), dtype=np.uint8)
    Image.fromarray(colours).resize((640, 480)).save(file := io.BytesIO(), "jpeg")
    return file.getvalue()


def regions():
    model = load_model(MODEL, "image", "cpu", torch.float32)
    for images in [10, 100]:
        files, boxes = list(map(photograph, range(images))), random_boxes(images, 80)
        compare(
            "`region_features`",
            f"{images} images",
            cold(partial(region_features, files, boxes, MODEL, device="cpu")),
            {"transformers and `grid_sample`": partial(by_sampling, files, boxes, model)},
            lambda a, b: f"correlation {np.corrcoef(a.ravel(), b.ravel())[0, 1]:.4f}",
            warm_up=images < 100,
        )


def untrained(regions, labels):
    with seeded(0):
        dictionary = ConfounderDictionary.from_features(regions, labels, 128)
        return ContextNetwork(regions.shape[1], len(dictionary.prior), dictionary)


def plain_losses(network, regions, labels, paired):
    x, (centre, other) = network(regions), paired.nonzero().T
    errors = -network.context_logits(x).log_softmax(1)[centre, labels[other]]
    context = (errors / paired.sum(1)[centre]).sum() / len(x)
    return functional.cross_entropy(network.own(x), labels), context


def paired_within(images):
    return (images[:, None] == images).fill_diagonal_(False)


def plain_fit(features, boxes, steps):
    """Sixteen images a batch, which is about 128 regions."""
    regions, labels, images = map(torch.tensor, (features, *boxes[["label", "image"]].to_numpy().T))
    pictures, network = list(boxes.groupby("image").indices.values()), untrained(regions, labels)
    slow = [weight for name, weight in network.named_parameters() if "dictionary" in name]
    rest = [weight for name, weight in network.named_parameters() if "dictionary" not in name]
    groups = [{"params": rest}, {"params": slow, "lr": 3e-3 / 32}]
    optimizer = torch.optim.AdamW(groups, 3e-3, weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for batch in np.random.default_rng(0).integers(len(pictures), size=(steps, 16)):
        rows = torch.from_numpy(np.concatenate([pictures[i] for i in batch]))
        optimizer.zero_grad()
        paired = paired_within(images[rows])
        sum(plain_losses(network, regions[rows], labels[rows], paired)).backward()
        optimizer.step()
        schedule.step()
    return lambda x: network.context_logits(network(torch.tensor(x))).softmax(1).detach().numpy()


def random_regions(images, labels):
    boxes, random = random_boxes(images, labels), np.random.default_rng(images)
    boxes["label"] = pd.factorize(boxes["label"])[0]
    centres = random.normal(size=(labels, 512))[boxes["label"]]
    return (0.4 * centres + random.normal(size=centres.shape)).astype(np.float32), boxes


def losses(images):
    features, boxes = random_regions(images, 80)
    regions, labels = torch.tensor(features), torch.tensor(boxes["label"].to_numpy())
    network = untrained(regions, labels)
    paired = paired_within(torch.tensor(boxes["image"].to_numpy()))

    def gradient(function, *neighbours):
        loss = sum(function(network, regions, labels, *neighbours, paired))
        return torch.autograd.grad(loss, list(network.parameters()))[0]

    compare(
        "`ContextNetwork`, `context_losses` and their gradient",
        f"{len(regions):,} regions",
        partial(gradient, context_losses, regions, labels),
        {"the same network, on a list of pairs": partial(gradient, plain_losses)},
    )


def training(images, labels):
    features, boxes = random_regions(images + 300, labels)
    old = boxes["image"] < images
    new = boxes[~old].reset_index(drop=True).reset_index()
    pairs = new.merge(new, on="image").query("index_x != index_y")
    given = features[old], boxes["label"][old], boxes["image"][old]

    def held_out(*predictors):
        chances = (p(features[~old])[pairs["index_x"], pairs["label_y"]] for p in predictors)
        return "held-out loss {:.2f} and {:.2f}".format(*(-np.log(p).mean() for p in chances))

    compare(
        "`ContextFeatures`: fit, 300 steps",
        f"{images:,} images, {labels} labels",
        lambda: ContextFeatures(steps=300, device="cpu").fit(*given).predict_context,
        {"a PyTorch loop": partial(plain_fit, given[0], boxes[old], 300)},
        held_out,
        warm_up=images < 1000,
    )


if __name__ == "__main__":
    section(__doc__)
    counting()
    regions()
    losses(16)
    losses(160)
    training(400, 15)
    training(10_000, 80)
