"""Rewriting stories

Stories from the lesson's world, with the default model loaded. The plain version is the same guidance as a logits processor for transformers' `generate`, which writes as many tokens for one story at a time. It lacks the nudges towards the old ending, so the endings differ. The target for one story is 5 seconds on two cores.
"""

from functools import partial

import torch
from timing import measure, row, section
from transformers import LogitsProcessor

from causalnb import rewrite_stories, rewrite_story
from causalnb.core.models import Loaded, load_model
from causalnb.generation.stories import FEW_SHOT, Story, as_stories, edit_prompt
from causalnb.generation.story_rewriting import ALPHA, DEFAULT_MODEL, guided_scores
from causalnb.worlds.stories import sample_stories


class Guidance(LogitsProcessor):
    """The three texts are three rows of a batch, and all are given the same next token."""

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return guided_scores(*scores.log_softmax(-1), ALPHA).expand_as(scores)


def with_generate(model: Loaded, story: Story, tokens: int) -> str:
    texts = [FEW_SHOT + edit_prompt(story), story.as_told, story.as_changed]
    inputs = model.tokenizer(texts, padding=True, padding_side="left", return_tensors="pt")
    written = model.network.generate(
        **inputs.to(model.network.device),
        logits_processor=[Guidance()],
        do_sample=False,
        min_new_tokens=tokens,
        max_new_tokens=tokens,
    )
    return model.tokenizer.decode(written[0, -tokens:])


def overlap(texts: list[str], truths: list[str]) -> float:
    pairs = [(set(a.split()), set(b.split())) for a, b in zip(texts, truths, strict=False)]
    return sum(len(a & b) / len(a | b) for a, b in pairs) / len(pairs)


if __name__ == "__main__":
    model, world = load_model(DEFAULT_MODEL, "causal"), sample_stories(17, seed=4017)
    first, *stories = as_stories(world)
    truths = world["references"].str[0].tolist()[1:]
    rewrite_story(*first), with_generate(model, first, 2)
    section(__doc__)
    for name, count, ours in [
        ("rewrite_story", 1, lambda: [rewrite_story(*stories[0])]),
        ("rewrite_stories", 16, partial(rewrite_stories, stories)),
    ]:
        mine = measure(ours, warm_up=False)
        texts = [rewrite.text for rewrite in mine.result]
        lengths = [len(model.tokenizer.encode(text)) for text in texts]
        jobs = list(zip(stories, lengths[:3], strict=False))
        plain = measure(lambda jobs=jobs: [with_generate(model, *j) for j in jobs], warm_up=False)
        shares = [overlap(endings, truths) for endings in (texts[:3], plain.result)]
        row(
            f"`{name}`",
            f"{count} {'story' if count == 1 else 'stories'}, {sum(lengths)} tokens",
            mine,
            "`generate`" + (", scaled from 3" if count > 3 else ""),
            plain.scaled(count / len(jobs)),
            "words shared with the true ending: {:.0%} and {:.0%}".format(*shares),
        )
