from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import sacrebleu
import torch
from transformers import BloomConfig, BloomForCausalLM, GPT2Config, GPT2LMHeadModel

from causalnb import InputError, Rewrite, rewrite_stories, rewrite_story
from causalnb.core.models import Loaded, load_model
from causalnb.generation.drafts import Draft, Nudges
from causalnb.generation.stories import FEW_SHOT, Story, as_stories, edit_prompt
from causalnb.generation.story_rewriting import DEFAULT_MODEL, decode, guided_scores, risk_ratios
from causalnb.generation.story_sampling import position_chances, sample_edits
from causalnb.generation.story_scores import story_scores
from causalnb.generation.story_tuning import fine_tune
from causalnb.language.branches import Branches
from causalnb.language.edits import diff, pieces, sentences, skeleton, words
from causalnb.language.scoring import piece_log_probs
from causalnb.worlds.stories import sample_stories

WORLD = sample_stories(8)
STORIES = as_stories(WORLD)
SHORT = Story("It was night.", "He lit a lamp.", "He lit nothing.", "He read. He slept.")


@pytest.fixture(scope="module")
def toy():
    return load_model("stand-in", "causal", "cpu", torch.float32)


@pytest.fixture(scope="module")
def real():
    return load_model(DEFAULT_MODEL, "causal", "cpu", torch.float32)


def next_token(network, tokens):
    with torch.no_grad():
        return network(torch.tensor([tokens])).logits[0, -1].log_softmax(-1)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_branches_equal_separate_passes_even_after_the_weights_change(toy, family):
    config = GPT2Config(vocab_size=260, n_embd=32, n_layer=2, n_head=2, initializer_range=0.2)
    network = deepcopy(toy.network) if family == "llama" else GPT2LMHeadModel(config).eval()
    for _ in range(2):
        texts, whole = (
            Branches(Loaded(network, toy.tokenizer), [5, 6, 7]),
            {"a": [5, 6, 7], "b": [], "c": [5, 6, 7]},
        )
        texts.graft("a"), texts.graft("c")
        for feed in [{"a": [1, 2], "b": [3], "c": [4, 4, 9]}, {"c": [8], "b": [2, 1]}, {"a": [9]}]:
            for name, predicted in texts.extend(feed).items():
                whole[name] += feed[name]
                assert torch.allclose(predicted[0], next_token(network, whole[name]), atol=1e-4)
        with torch.no_grad():
            network.get_input_embeddings().weight[6] += torch.randn(network.config.hidden_size)


def test_a_model_that_would_misread_the_branches_is_refused(toy):
    bloom = BloomForCausalLM(BloomConfig(vocab_size=260, hidden_size=8, n_layer=1, n_head=1))
    with pytest.raises(InputError, match="position ids"):
        rewrite_story(*SHORT, model=(bloom, toy.tokenizer))


def test_without_guidance_it_is_transformers_greedy_decoding(real):
    (ours,) = decode(real, STORIES[:1])
    prompt = real.tokenizer(FEW_SHOT + edit_prompt(STORIES[0]), return_tensors="pt")
    output = real.network.generate(**prompt, max_new_tokens=32, do_sample=False)
    theirs = real.tokenizer.decode(
        output[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True
    )
    assert theirs.strip().partition("\n")[0] == ours


def test_guidance_equals_three_separate_passes(toy):
    written, draft = [], Draft(SHORT, toy.tokenizer)
    while not draft.done:
        texts = edit_prompt(SHORT), SHORT.as_told, SHORT.as_changed
        editor, told, changed = (
            next_token(toy.network, toy.tokenizer.encode(t) + written) for t in texts
        )
        written.append(
            draft.write(
                torch.where(editor >= editor.max() - 7, editor + 2 * (changed - told), -torch.inf)
            )
        )
    assert (
        decode(toy, [SHORT], alpha=2, examples="")
        == [draft.text]
        != decode(toy, [SHORT], examples="")
    )


def test_guidance_cannot_choose_an_implausible_token():
    scores = guided_scores(
        torch.tensor([0.0, -6, -8]), torch.zeros(3), torch.tensor([0.0, 10, 99]), alpha=1
    )
    assert scores.argmax() == 1


def test_a_rewrite_changes_what_the_intervention_reaches_and_keeps_the_background(real):
    rewrite = rewrite_story(
        "Ivan went to the fruit stall.",
        "He bought a bag of apples.",
        "He bought a bag of oranges.",
        "He washed the apples at home. He shared the apples with his sister. Then they watched a film.",
        model=real,
    )
    assert "apples" not in rewrite.text and "oranges" in rewrite.text
    assert "with his sister. Then they watched" in rewrite.text and "oranges+}" in repr(rewrite)


def test_batches_seeds_and_unchanged_stories(toy):
    stories = [SHORT._replace(premise=f"It was night {i}.") for i in range(7)] + [
        SHORT._replace(counterfactual=SHORT.initial)
    ]
    together = rewrite_stories(pd.DataFrame(stories), model=toy)
    assert together[6] == rewrite_story(*stories[6], model=toy) and together[7].text == SHORT.ending
    variants = [
        rewrite_story(*SHORT, model=toy, temperature=1, seed=seed).text for seed in (0, 0, 1)
    ]
    assert variants[0] == variants[1] != variants[2]
    assert rewrite_stories([], model=toy) == []


def dictate(draft, *texts):
    """Offer the texts' tokens in order of preference, until the draft is done."""
    streams = [draft.tokenizer.encode(text) for text in texts]
    for step in range(len(streams[0])):
        scores = torch.zeros(len(draft.tokenizer))
        for rank, stream in reversed(list(enumerate(streams))):
            scores[stream[step]] = 100 - rank
        draft.write(scores)
        if draft.done:
            break
    return draft.text


@pytest.mark.parametrize(
    "ending", ['Dr. Li paid $3.50. "Go!" Ok', "One line with no stop", "Wait... what?! Fine."]
)
def test_a_draft_that_copies_stops_where_the_ending_does(toy, ending):
    draft = Draft(SHORT._replace(ending=ending), toy.tokenizer)
    assert dictate(draft, f" {ending} And more.") == ending and draft.changed == 0


def test_a_guarded_draft_does_not_echo(toy):
    story = SHORT._replace(counterfactual="a b c d e f.", ending="Something else entirely.")
    assert dictate(Draft(story, toy.tokenizer), " a b c d e f.") == story.counterfactual
    guarded = dictate(Draft(story, toy.tokenizer, Nudges()), " a b c d e f.", " u v w x y z.")
    assert story_scores([story], [guarded], [[story.ending]])["echo"](np.array([0])) == 0


@pytest.mark.parametrize(
    ("story", "options", "cause"),
    [
        (SHORT._replace(ending=" "), {}, "ending of story 0"),
        (SHORT._replace(premise=None), {}, "premise"),
        (SHORT._replace(ending="word " * 1000), {}, "limit is 4,000"),
        (SHORT, {"alpha": float("nan")}, "alpha"),
        (SHORT, {"model": 3}, "pair"),
    ],
)
def test_bad_stories_are_refused(story, options, cause):
    with pytest.raises(InputError, match=cause):
        rewrite_story(*story, **{"model": "stand-in"} | options)


def test_text_stays_text():
    story = Story("<script>", "<img>", "<b> & 你好", "a <i>b</i>")
    html = Rewrite(story, "a <u>c")._repr_html_()
    assert not any(tag in html for tag in ["<script", "<img", "<b>", "<u>"]) and "你好" in html
    assert diff("She won it.", "She lost it, sadly.") == "She [-won-] {+lost+} it{+, sadly+}."


def test_words_sentences_and_skeletons():
    assert sentences('Mr. Li left. "Why?" 3.5 km') == ["Mr. Li left.", '"Why?"', "3.5 km"]
    for story, (reference,) in zip(STORIES, WORLD["references"], strict=True):
        assert "".join(pieces(story.ending)) == story.ending
        for text in (story.ending, reference):
            rest = iter(words(text))
            assert all(word in rest for word in skeleton(story.ending, reference))


def test_scores_match_sacrebleu_and_a_count_by_eye():
    endings = [story.ending for story in STORIES]
    references = [
        [true, story.as_changed]
        for (true,), story in zip(WORLD["references"], STORIES, strict=True)
    ]
    expected = sacrebleu.corpus_bleu(endings, list(zip(*references, strict=True))).score
    assert story_scores(STORIES, endings, references)["BLEU"](np.arange(8)) == pytest.approx(
        expected
    )
    story = Story("p", "x", "It rained hard.", "A b c. D e f.")
    scores = story_scores(
        [story], ["It rained hard. D e f."], [["A z it. D e f.", "A b c. D e y."]]
    )
    found = [scores[name](np.array([0])) for name in ("deletion F1", "insertion F1", "echo")]
    assert found == pytest.approx([2 * 2 / (3 + 2), 2 * 1 / (3 + 2), 1 / 2])


def test_with_no_change_every_word_is_equally_likely_to_be_edited(toy):
    ratios = risk_ratios(SHORT._replace(counterfactual=SHORT.initial), toy)
    assert position_chances(SHORT.ending, ratios.to_numpy()) == pytest.approx(
        [0.25, 0.25, 0, 0.25, 0.25, 0], abs=1e-4
    )


def log_likelihood(model, contexts, endings):
    return sum(scores.sum() for scores in piece_log_probs(model, contexts, endings))


def test_the_sampler_climbs_its_target(toy):
    masked, contexts = (
        load_model("stand-in", "masked", "cpu"),
        [story.as_changed for story in STORIES],
    )
    edited = sample_edits(STORIES, toy, masked, steps=10)
    assert log_likelihood(toy, contexts, edited) > log_likelihood(
        toy, contexts, [s.ending for s in STORIES]
    )
    assert edited == sample_edits(STORIES, toy, masked, steps=10)


def test_fine_tuning_learns_on_a_copy_and_is_cached(toy):
    before, prompts = deepcopy(toy.network.state_dict()), list(map(edit_prompt, STORIES))
    endings = WORLD["references"].str[0].tolist()
    first, again = (fine_tune(toy, STORIES, endings, layers=1, epochs=10) for _ in range(2))
    assert (
        log_likelihood(first, prompts, endings)
        == log_likelihood(again, prompts, endings)
        > log_likelihood(toy, prompts, endings)
    )
    assert all(
        torch.equal(weight, before[name]) for name, weight in toy.network.state_dict().items()
    )
