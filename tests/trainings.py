"""Small trainings, of the loop itself and of each estimator, that tests also run as a program.

`python trainings.py OUT NAME...` saves what each returns. With STALL_AT set, it says so and waits
after that many steps, to be killed.
"""

import os
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.optim.optimizer import register_optimizer_step_post_hook

import causalnb
from causalnb.core import processes
from causalnb.core.devices import seeded
from causalnb.core.processes import divisible
from causalnb.core.training import classification_loss, train
from causalnb.neural.tde import DeconfoundedHead


def rows(count, width=6):
    random = np.random.default_rng(0)
    labels = np.arange(count) % 3
    return torch.tensor(random.normal(size=(count, width)) + labels[:, None]), torch.tensor(labels)


def fitted(build, tensors, loss=classification_loss, seed=0, **options):
    with seeded(seed):
        model = build().double()
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    options = {"epochs": 3, "batch_size": 8, "device": "cpu"} | options
    losses = train(model, optimizer, tensors, loss, **options)
    return [np.array(losses), *(values.numpy() for values in model.state_dict().values())]


def head():
    return nn.Sequential(nn.Linear(6, 8), DeconfoundedHead(8, 3))


class Rare(nn.Module):
    """One layer that a single row uses, and one that none does."""

    def __init__(self):
        super().__init__()
        self.usual, self.rare, self.unused = (nn.Linear(6, 3) for _ in range(3))

    def forward(self, x):
        odd = x[:, :1] == rows(1)[0][0, 0]
        return self.usual(x) + odd * self.rare(x) if odd.any() else self.usual(x)


def skipped_labels():
    x, y = rows(37)
    return fitted(head, [x, y.masked_fill(y == 1, -100)])


def worst_row(model, x, y):
    return functional.cross_entropy(model(x), y, reduction="none").max()


def penalised(model, x, y):
    return divisible(classification_loss)(model, x, y) + model[0].weight.square().sum()


LOOPS = {
    "uneven": lambda: fitted(head, rows(37)),  # batches of 8 and 7
    "lone_row": lambda: fitted(head, rows(5), batch_size=2),
    "weighted": lambda: fitted(head, rows(37), sampling_weights=torch.arange(37.0)),
    "skipped_labels": skipped_labels,
    "rare_layer": lambda: fitted(Rare, rows(37)),
    "penalised": lambda: fitted(head, rows(37), penalised),
    "own_start": lambda: fitted(head, rows(37), seed=int(os.environ.get("RANK", 0))),
    "worst_row": lambda: fitted(head, rows(37), worst_row),
    "batch_norm": lambda: fitted(lambda: nn.Sequential(nn.BatchNorm1d(6), head()), rows(37)),
}


def tde():
    x, y = rows(301)
    model = causalnb.TDEClassifier(steps=20, device="cpu").fit(x, y)
    return [model.predict_proba(x), model.head_.direction.numpy(), model.alpha_]


def invariant():
    x, y = (values.numpy() for values in rows(60))
    return [causalnb.InvariantClassifier(steps=8, device="cpu").fit(x, y, np.arange(60) % 2).coef_]


def context():
    x, y = rows(24)
    model = causalnb.ContextFeatures(8, steps=6, device="cpu").fit(x, y, np.arange(24) // 2)
    return [model.transform(x)]


def learned(fit):
    """The loss at each step's end is not kept by estimators, so it is read from the loop."""
    losses, combine = [], processes.combine_gradients

    def watched(*arguments):
        losses.append(float(value := combine(*arguments)))
        return value

    with patch("causalnb.core.training.combine_gradients", watched):
        fit()
    return [losses[-1]]


TEXTS = [
    "Ada is a poet.",
    "Bob met a very old poet in Oslo.",
    "A poet",
    "Cy, a poet, left.",
    "poet",
]
SPANS = [[(text.index("poet"), text.index("poet") + 4, "job")] for text in TEXTS]


def stand_in(task):
    from causalnb.core.models import load_model

    return load_model("stand-in", task, "cpu", torch.float32)


def captioner():
    regions = np.random.default_rng(0).normal(size=(5, 4, 6)).astype(np.float32)
    model = causalnb.Captioner(None, width=16, entries=4, steps=6, device="cpu")
    model.fit(regions, TEXTS)


def ranker():
    from causalnb.worlds.scene_dialogs import scene_dialogs

    models = {"text_model": stand_in("text"), "image_model": stand_in("image")}
    table = scene_dialogs(8, rounds=3, pixels=32)
    causalnb.AnswerRanker(**models, pixels=32, epochs=2, device="cpu").fit(table)


def segmenter():
    images = np.random.default_rng(0).integers(0, 255, (6, 48, 48, 3), np.uint8)
    model = causalnb.ContextSegmenter(stand_in("image"), rounds=1, pixels=48, steps=4, device="cpu")
    model.fit(images, [["a"], ["b"]] * 3)


def tagger():
    from causalnb.language.tagger import Tagger

    Tagger(stand_in("text"), fine_tune=True, steps=6, device="cpu").fit(TEXTS, SPANS)


def concepts():
    model = causalnb.ConceptExtractor(stand_in("text"), epochs=6, topics=None, device="cpu")
    model.fit(TEXTS, [["poet"]] * 5)


def extractor():
    from causalnb.worlds.namesakes import namesake_sentences, namesake_world

    table = namesake_sentences(namesake_world(1, 1), 12)
    model = causalnb.LongTailExtractor(
        "entities", stand_in("text"), width=16, epochs=6, device="cpu"
    )
    model.fit(table, table["spans"])


def two_heads():
    from causalnb.text.text_effects import fit_heads
    from causalnb.text.top_layers import Corpus
    from causalnb.text.tuning import Tuning

    corpus = Corpus(TEXTS * 2, model=stand_in("text"), layers=1, device="cpu")
    tensors = [torch.arange(10), torch.empty(10, 0), torch.arange(10) % 2, torch.arange(10.0)]
    fit_heads(corpus, tensors, False, Tuning(epochs=3, batch_size=5))


def pair_writer():
    from causalnb.generation.pair_tuning import tune_weights
    from causalnb.generation.short_training import Recipe

    tune_weights(stand_in("causal"), TEXTS, TEXTS[::-1], Recipe(1, epochs=3, batch_size=3))


def story_writer():
    from causalnb.generation.story_tuning import fine_tune

    stories = [("It rained.", "Al stayed in.", "Al left.", "Al read.")] * 3
    fine_tune(stand_in("causal"), stories, TEXTS[:3], layers=1, epochs=6)


ESTIMATORS = {job.__name__: job for job in (tde, invariant, context)} | {
    job.__name__: lambda job=job: learned(job)
    for job in (
        *(captioner, ranker, segmenter, tagger, concepts),
        *(extractor, two_heads, pair_writer, story_writer),
    )
}


def refusal(job):
    try:
        job()
    except causalnb.InputError as error:
        return [str(error)]
    return ["accepted"]


def other_rows():
    x, y = rows(37)
    return fitted(head, [x + int(os.environ["RANK"]), y])


def other_closure():
    scale = 1 + int(os.environ["RANK"])
    return fitted(head, rows(37), lambda *batch: scale * worst_row(*batch))


def with_dropout():
    return fitted(lambda: nn.Sequential(nn.Dropout(), head()), rows(37))


@contextmanager
def after_each_step(action):
    """Call `action(steps so far)` after each optimiser's step, and yield the list of steps."""
    steps = []

    def hook(*_):
        steps.append(len(steps) + 1)
        action(len(steps))

    with register_optimizer_step_post_hook(hook):
        yield steps


def stop_at(limit):
    def stop(steps):
        if steps == limit:
            raise KeyboardInterrupt

    return after_each_step(stop)


def resumed():
    """Interrupted and resumed, where the processes do not share a folder."""
    with causalnb.checkpoints(Path(sys.argv[1], f"checkpoints{os.environ['RANK']}"), seconds=0):
        try:
            with stop_at(8):
                with_dropout()
        except KeyboardInterrupt:
            with stop_at(None) as steps:
                return [*with_dropout(), len(steps)]


JOINT = {
    "other_rows": lambda: refusal(other_rows),
    "other_closure": lambda: refusal(other_closure),
    "with_dropout": with_dropout,
    "resumed": resumed,
}


@contextmanager
def exactly():
    """No dropout, which differs by process, and no bfloat16, whose rounding hides small faults."""
    with (
        patch.object(functional, "dropout", lambda x, *_, **__: x),
        patch.object(functional, "dropout1d", lambda x, *_, **__: x),
        patch.object(torch.cpu, "_is_avx512_bf16_supported", lambda: False),
    ):
        yield


def stall(steps):
    if str(steps) == os.environ.get("STALL_AT"):
        print("stalled", flush=True)
        time.sleep(120)


def main(out, *names):
    for name in names:
        merge = patch.object(processes, "_merge_statistics", wraps=processes._merge_statistics)
        with merge as divided, after_each_step(stall):
            if name in JOINT:
                found = JOINT[name]()
            elif "RANK" in os.environ:
                with exactly():
                    found = (LOOPS | ESTIMATORS)[name]()
            else:
                with causalnb.checkpoints(Path(out, "checkpoints"), seconds=0):
                    found = ESTIMATORS[name]()
        np.savez(Path(out, f"{name}{os.environ.get('RANK', '')}"), *found, divided.call_count)


if __name__ == "__main__":
    main(*sys.argv[1:])
