"""rewrite_story beside the same guidance written as a logits processor for transformers' generate."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from transformers import LogitsProcessor

from causalnb import datasets, rewrite_stories, rewrite_story
from causalnb.core.models import Loaded, load_model
from causalnb.generation.stories import FEW_SHOT, Story, as_stories, edit_prompt
from causalnb.generation.story_rewriting import ALPHA, DEFAULT_MODEL, guided_scores


class Guidance(LogitsProcessor):
    """The three texts are three rows of a batch, and all are given the same next token."""

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return guided_scores(*scores.log_softmax(-1), ALPHA).expand_as(scores)


def with_generate(model: Loaded, story: Story, tokens: int) -> None:
    texts = [FEW_SHOT + edit_prompt(story), story.as_told, story.as_changed]
    inputs = model.tokenizer(texts, padding=True, padding_side="left", return_tensors="pt")
    model.network.generate(
        **inputs.to(model.network.device),
        logits_processor=[Guidance()],
        do_sample=False,
        min_new_tokens=tokens,
        max_new_tokens=tokens,
    )


def seconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


if __name__ == "__main__":
    model = load_model(DEFAULT_MODEL, "causal")
    stories = as_stories(datasets.load("timetravel")["dev"].sample(24, random_state=1))
    print(f"{model.network.device}, {model.network.dtype}; seconds a story")
    print(
        f"first call, which reads the examples: {seconds(partial(rewrite_story, *stories[0])):.2f}"
    )
    ours = [seconds(partial(rewrite_story, *story)) for story in stories]
    print(f"rewrite_story: median {np.median(ours):.2f}, slowest {max(ours):.2f}")
    print(f"rewrite_stories: {seconds(partial(rewrite_stories, stories)) / len(stories):.2f}")
    lengths = [len(model.tokenizer.encode(rewrite.text)) for rewrite in rewrite_stories(stories)]
    theirs = [
        seconds(partial(with_generate, model, *job)) for job in zip(stories, lengths, strict=True)
    ]
    print(
        f"generate, for as many tokens: median {np.median(theirs):.2f}, slowest {max(theirs):.2f}"
    )
