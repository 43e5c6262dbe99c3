"""CUDA paths, with stand-in models and no network. It imports nothing that a GPU host may lack."""

from copy import deepcopy

import numpy as np
import pytest
import torch

from causalnb import (
    AdjustedHead,
    ConfounderDictionary,
    DeconfoundedHead,
    TDEClassifier,
    nwgm,
    rewrite_stories,
)
from causalnb.core.encoding import encode_images, encode_texts
from causalnb.core.models import load_model
from causalnb.course.lessons import all_lessons, stand_ins
from causalnb.course.runner import run_lesson
from causalnb.generation.story_rewriting import risk_ratios
from causalnb.worlds.pictures import Clouds, long_tail_counts
from causalnb.worlds.stories import sample_stories

pytestmark = pytest.mark.gpu
DEVICES = ["cpu", "cuda"]


@pytest.mark.lesson
@pytest.mark.parametrize(
    "lesson", [one for one in all_lessons() if one.part != "foundations"], ids=lambda one: one.name
)
def test_the_lesson_runs_on_cuda(lesson, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    scoreboard = run_lesson(lesson, tmp_path, stand_ins(lesson) | {"device": "cuda"})
    assert scoreboard["device"] == "cuda" and scoreboard["rows"]
    assert "Stand-in models have random weights" in (tmp_path / lesson.path.name).read_text(
        encoding="utf-8"
    )


def test_layers_agree_with_the_cpu():
    features, labels, strata = torch.randn(60, 8), torch.arange(60) % 5, torch.arange(60) % 3
    dictionary = ConfounderDictionary.from_features(features, strata, 8)
    for layer in (DeconfoundedHead(8, 5), dictionary):
        assert torch.allclose(
            deepcopy(layer).cuda()(features.cuda()).cpu(), layer(features), atol=1e-4
        )
    head = AdjustedHead(8, labels, strata)
    assert torch.allclose(
        deepcopy(head).cuda().intervene(features.cuda()).cpu(), head.intervene(features), atol=1e-5
    )
    assert nwgm(torch.randn(3, 5, device="cuda"), dictionary.prior).is_cuda


def test_the_classifier_agrees_with_the_cpu():
    clouds = Clouds()
    training, (test, _) = (
        clouds.sample(long_tail_counts(30, 300, 100)),
        clouds.sample(np.full(30, 50)),
    )
    on_cpu, on_gpu = (TDEClassifier(alpha=1.0, device=device).fit(*training) for device in DEVICES)
    assert on_gpu.head_.weight.is_cuda and not on_cpu.head_.weight.is_cuda
    assert (on_cpu.predict(test) == on_gpu.predict(torch.tensor(test).cuda())).mean() > 0.98


def test_encoders_agree_with_the_cpu():
    images = np.random.default_rng(0).integers(256, size=(40, 32, 32, 3), dtype=np.uint8)
    for encode, task, items in [
        (encode_images, "image", images),
        (encode_texts, "text", ["a", "longer text"]),
    ]:
        on_cpu = encode(items, load_model("stand-in", task, "cpu", torch.float32))
        assert np.linalg.norm(encode(items, "stand-in", "cuda") - on_cpu) < 0.1 * np.linalg.norm(
            on_cpu
        )


def test_language_models_agree_with_the_cpu():
    models, stories = (
        [load_model("stand-in", "causal", d, torch.float32) for d in DEVICES],
        sample_stories(2),
    )
    on_cpu, on_gpu = (rewrite_stories(stories, model=model) for model in models)
    assert on_cpu == on_gpu
    assert np.allclose(*(risk_ratios(on_cpu[0].story, model) for model in models), atol=1e-2)
