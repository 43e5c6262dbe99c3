"""COPT's parts beside enumeration and hand calculations, and the generator as users call it."""

from copy import deepcopy
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib import pyplot as plt
from test_constrained import stand_in, toy

from causalnb import DialogueGenerator, InputError, drop_overlaps, plot_rewards, score_replies
from causalnb.core.checkpoints import checkpoints
from causalnb.core.devices import seeded
from causalnb.generation.adversarial import Players, Rules, contest
from causalnb.generation.dialogue import (
    Discriminator,
    counterfactual_replies,
    policy_loss,
    regs_loss,
    stepgan_loss,
)
from causalnb.generation.exchanges import exchanges, history_prompts
from causalnb.generation.pair_tuning import blank_writer, with_weights
from causalnb.generation.recurrent_speakers import blank_speaker
from causalnb.generation.reply_search import drawn_replies, likeliest_replies
from causalnb.generation.reply_tokens import reply_rows, sampled_replies, token_log_probs
from causalnb.generation.reward_analysis import reward_table
from causalnb.generation.speakers import load_speaker
from causalnb.generation.token_batches import padded, with_mask
from causalnb.worlds.advice import SHRUG, advice_words, all_advice, sample_advice

CPU = torch.device("cpu")
KINDS = ["causal", "seq2seq", "blank-lstm", "blank-hred"]
CHATS = [["hello", "good morning", "how are you", "very well thanks"], ["bye", "see you"]]
BRIEF = {"steps": 2, "warm_up": 2, "batch_size": 4, "max_tokens": 6, "device": "cpu"}


def luck(seed=0):
    return torch.Generator().manual_seed(seed)


def speaker(kind):
    model = kind if kind.startswith("blank") else stand_in(kind)
    return load_speaker(model, " ".join(sum(CHATS, [])).split(), "cpu", 0)


def batch(model):
    histories, said = exchanges(CHATS)
    prompts = model.tokenizer(history_prompts(model.tokenizer, histories, 96))["input_ids"]
    return prompts, padded(reply_rows(model, said), CPU)


def weights(model):
    return torch.cat([weight.detach().flatten() for weight in model[0].parameters()])


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CAUSALNB_CACHE", str(tmp_path_factory.mktemp("cache")))
        return DialogueGenerator("blank-lstm", epochs=40, **BRIEF).fit(CHATS)


@pytest.mark.parametrize("temperature", [1, 0.5])
@pytest.mark.parametrize("kind", KINDS)
def test_an_unchanged_policy_replays_the_human_reply(kind, temperature):
    prompts, human = batch(model := speaker(kind))
    replays = counterfactual_replies(
        model, deepcopy(model), prompts, human, luck(), 24, temperature
    )
    assert torch.equal(replays, human)


def test_replays_of_the_behaviour_policy_s_own_replies_follow_the_target():
    def enumerated(model):
        pairs = torch.tensor(list(product(range(5), repeat=2)))
        logits = model.network(torch.cat([torch.ones(25, 1).long(), pairs], 1)).logits.detach()
        return logits[:, :2].softmax(-1).gather(2, pairs[..., None]).prod(1).view(5, 5)

    def shares(replies):
        return torch.bincount(replies.clamp(min=0) @ torch.tensor([5, 1]), minlength=25) / 6000

    mu, pi, prompts, generator = toy(3), toy(4), [[1]] * 6000, luck()
    own = sampled_replies(mu, prompts, generator, 2)
    replays = counterfactual_replies(mu, pi, prompts, own, generator, 2)
    for model, replies in [(mu, own), (pi, replays)]:
        chances = enumerated(model)
        chances[0] = torch.tensor([chances[0].sum(), 0, 0, 0, 0])  # nothing follows the end
        assert (shares(replies) - chances.flatten()).abs().max() < 0.025
    assert (shares(own) - shares(replays)).abs().max() > 0.1


@pytest.mark.parametrize("kind", KINDS)
def test_padded_log_probabilities_are_the_model_s_own_loss(kind):
    prompts, human = batch(model := speaker(kind))
    ours = token_log_probs(model, prompts, human)
    for prompt, padded_reply, found in zip(prompts, human, ours, strict=True):
        reply = padded_reply[padded_reply >= 0].tolist()
        if kind == "causal":
            prompt, labels = prompt + reply, [-100] * len(prompt) + reply
        tokens = torch.tensor([prompt])
        labels = torch.tensor([labels if kind == "causal" else reply])
        loss = model.network(input_ids=tokens, attention_mask=tokens * 0 + 1, labels=labels).loss
        assert found.sum().item() == pytest.approx(-loss.item() * len(reply), abs=1e-3)


@pytest.mark.parametrize("kind", KINDS[2:])
def test_a_recurrent_model_s_cache_survives_beam_search(kind):
    prompts, _ = batch(model := speaker(kind))
    tokens = padded(prompts, CPU)
    search = {"attention_mask": (tokens >= 0).long(), "num_beams": 3, "max_new_tokens": 6}
    with_cache, without = (
        model.network.generate(tokens.clamp(min=0), use_cache=cache, min_new_tokens=5, **search)
        for cache in (True, False)
    )
    assert torch.equal(with_cache, without)


@pytest.mark.parametrize(("kind", "width"), [*product(KINDS, [3]), *product(["toy"], [1, 2, 9])])
def test_the_beam_search_finds_what_generate_does(kind, width):
    if kind == "toy":  # its few tokens make replies end at many lengths
        model, prompts = toy(3), [[*row] for row in product(range(1, 5), repeat=2)]
    else:
        prompts, _ = batch(model := speaker(kind))
    network, unknown = model.network, model.tokenizer.unk_token_id
    end, causal = network.generation_config.eos_token_id, not network.config.is_encoder_decoder
    tokens, search = padded(prompts, CPU, left=causal), {"max_new_tokens": 6, "min_new_tokens": 1}
    search["suppress_tokens"] = None if unknown in (None, end) else [unknown]
    lines = network.generate(**with_mask(tokens), num_beams=width, pad_token_id=end, **search)
    lines = lines[:, tokens.shape[1] if causal else 1 :].tolist()
    expected = [line[: [*line, end].index(end)] for line in lines]
    assert likeliest_replies(model, prompts, 6, width) == expected


def test_drawn_replies_follow_the_model_and_are_never_empty():
    model = toy(3)
    replies = drawn_replies(model, [[1]] * 4000, 1, lambda logits: logits / 2, luck())
    chances = (model.network(torch.tensor([[1]])).logits[0, 0, 1:] / 2).softmax(0).detach()
    assert np.allclose(np.bincount(np.ravel(replies)) / 4000, [0, *chances], atol=0.03)


@pytest.mark.parametrize("stopped_in", ["practise", "play"])
def test_a_stopped_contest_resumes_to_the_same_end(fitted, stopped_in, tmp_path, monkeypatch):
    calls, method, ours = [], getattr(Players, stopped_in), deepcopy(fitted)

    def stop_once(*arguments):
        calls.append(arguments[1])
        if len(calls) == 2:
            raise KeyboardInterrupt
        return method(*arguments)

    monkeypatch.setattr(Players, stopped_in, stop_once)
    with checkpoints(tmp_path, seconds=0):
        with pytest.raises(KeyboardInterrupt):
            ours.fit(CHATS)
        state = torch.get_rng_state()
        ours.fit(CHATS)
    assert calls[2] == calls[1] and calls.count(calls[0]) == 1
    assert torch.equal(weights(ours.target_), weights(fitted.target_))
    assert ours.rewards_.equals(fitted.rewards_) and torch.equal(state, torch.get_rng_state())


def test_hred_reads_each_turn_and_then_the_turns():
    network, tokenizer = blank_speaker("blank-hred", ["x", "y"], "cpu")
    histories, encoder = [["a : x y x", "b : y", "a : x", "b :"], ["a : y", "b :"]], network.encoder
    tokens = padded(tokenizer([" ".join(turns) for turns in histories])["input_ids"], CPU)
    for turns, ours in zip(histories, encoder(tokens.clamp(min=0), tokens >= 0)[0], strict=True):
        rows = map(torch.tensor, tokenizer(turns)["input_ids"])
        vectors = torch.stack([encoder.words(encoder.embed(row))[0][-1] for row in rows])
        assert torch.allclose(ours[0], encoder.turns(vectors)[0][-1], atol=1e-5)


def test_neither_later_tokens_nor_padding_change_a_reward():
    with seeded(0):
        judge = Discriminator(torch.randn(9, 8))
    prompts = torch.tensor([[1, 2, -100, -100]])
    one, other = judge(prompts, torch.tensor([[3, 4, 5, 6]]), torch.tensor([[3, 4, 7, -100]]))
    assert torch.allclose(one[:, :2], other[:, :2]) and one[0, 2] != other[0, 2]
    assert torch.allclose(judge(prompts[:, :2], torch.tensor([[3, 4, 5, 6]]))[0], one, atol=1e-6)


@pytest.mark.parametrize("human", [True, False])
def test_the_discriminator_s_losses_by_hand(human):
    rewards, present = torch.tensor([[0.9, 0.3, 0.01]]), torch.tensor([[True, True, False]])
    right = np.array([0.9, 0.3] if human else [0.1, 0.7])
    assert stepgan_loss(rewards.logit(), present, human) == pytest.approx(-np.log(right.mean()))
    many = rewards.logit().expand(20_000, 3), present.expand(20_000, 3)
    assert regs_loss(*many, human, luck()) == pytest.approx(-np.log(right).mean(), abs=0.03)


def test_the_policy_gradient_is_that_of_the_expected_reward():
    logits = torch.tensor([0.5, 0.3, 0.2]).log().requires_grad_()
    draws, present = np.repeat([0, 1, 2], [5, 3, 2])[:, None], torch.ones(10, 1)
    for rewards in (torch.tensor([0.1, 0.9, 0.4]), torch.full([3], 0.75)):
        loss = policy_loss(logits.log_softmax(0)[draws], rewards[draws], present)
        [ours], [exact] = (
            torch.autograd.grad(value, logits) for value in (-loss, logits.softmax(0) @ rewards)
        )
        assert torch.allclose(ours, exact, atol=1e-6)
    assert not ours.any()


@pytest.mark.parametrize("counterfactual", [True, False])
@pytest.mark.parametrize("reward", ["regs", "stepgan"])
def test_a_contest_moves_the_policy_towards_people(reward, counterfactual):
    asked, options = [["well"]] * 20, {"steps": 0, "epochs": 30, "device": "cpu"}
    undecided = DialogueGenerator("blank-lstm", **options).fit(asked, ["yes", "no"] * 10)
    before = np.exp(undecided.log_probs(asked[:1], ["yes"]))
    undecided.target_.network.requires_grad_(True)
    human = reply_rows(undecided.target_, ["yes"] * 18 + ["no"] * 2)
    rules = Rules(reward, counterfactual, "sampled", 10, 20, 1, 2e-4, 1.0, 20, 3, 0)
    contest(undecided.behaviour_, undecided.target_, undecided.prompts(asked), human, rules)
    assert 0.4 < before < 0.6 < np.exp(undecided.log_probs(asked[:1], ["yes"]))


def test_the_behaviour_policy_is_trained_and_then_frozen(fitted):
    likelihood = DialogueGenerator(**fitted.get_params() | {"steps": 0}).fit(CHATS)
    assert torch.equal(weights(fitted.behaviour_), weights(likelihood.target_))
    assert not torch.equal(weights(fitted.behaviour_), weights(fitted.target_))
    histories, said = exchanges(CHATS)
    assert likelihood.predict(histories) == said and np.exp(-likelihood.score(CHATS)) < 1.2


def test_the_same_seed_gives_the_same_fit_and_copt_changes_no_batch(fitted):
    again, plain = (
        DialogueGenerator(**fitted.get_params() | {"counterfactual": copt}).fit(CHATS)
        for copt in (True, False)
    )
    assert torch.equal(weights(again.target_), weights(fitted.target_))
    first = fitted.rewards_.query("step == 0")
    assert np.allclose(first["human"], first["counterfactual"])
    assert plain.rewards_.query("step == 0").equals(first.drop(columns="counterfactual"))


@pytest.mark.parametrize("kind", KINDS)
def test_fit_save_and_load_leave_the_user_s_things_alone(kind, tmp_path):
    model = kind if kind.startswith("blank") else stand_in(kind)
    layers, state = None if model == kind else 1, torch.get_rng_state()
    if layers:
        before, settings = weights(model), model.network.train().generation_config.to_dict()
    chats = pd.Series(
        [*CHATS, ("价格 $5 <b>", "好 😀"), np.array(["x " * 9000, "ok"])], [7, 7, 1, 0]
    )
    ours = DialogueGenerator(model, epochs=1, layers=layers, negatives="counterfactual", **BRIEF)
    loaded = DialogueGenerator.load(ours.fit(chats).save(tmp_path / "model"), "cpu")
    for search in ({}, {"temperature": 1, "seed": 3}):
        assert loaded.predict(chats, **search) == ours.predict(chats, **search)
    assert np.allclose(loaded.log_probs(chats), ours.log_probs(chats), atol=1e-4)
    assert loaded.rewards_.equals(ours.rewards_)
    assert torch.equal(weights([loaded.discriminator_]), weights([ours.discriminator_]))
    assert torch.equal(state, torch.get_rng_state())
    if layers:
        assert torch.equal(before, weights(model)) and model.network.training
        assert model.network.generation_config.to_dict() == settings


def test_one_exchange_is_enough_and_no_histories_get_no_replies(tmp_path):
    ours = DialogueGenerator("blank-hred", epochs=20, steps=0).fit([["hi", "hello"]])
    loaded = DialogueGenerator.load(ours.save(tmp_path / "model"))
    assert loaded.predict([["hi"]]) == ["hello"] and loaded.predict([]) == []


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([[]], {}, "no replies"),
        ([[["alone"]]], {}, "two or more turns"),
        (["hello"], {}, "not a str"),
        ([pd.DataFrame({"turns": CHATS})], {}, "not a DataFrame"),
        ([["hello", "hi"]], {}, "not lists of turns"),
        ([[["hello", None]]], {}, "In dialogue 0"),
        ([[["hello", " "]]], {}, "blank"),
        ([[["caf\udce9", "yes"]]], {}, "damaged"),
        ([[["hello"]], ["a", "b"]], {}, "1 histories and 2 replies"),
        ([[["hello"]], [np.nan]], {}, "missing"),
        ([[["hello", "word " * 600]]], {}, "limit is 512"),
        ([CHATS], {"vocabulary": 2}, "raise vocabulary"),
        ([CHATS], {"vocabulary": "hello"}, "not a str"),
        ([CHATS], {"reward": "reg"}, "regs"),
        ([CHATS], {"temperature": 0}, "temperature"),
        ([CHATS], {"steps": -1}, "steps"),
        ([CHATS], {"layers": 1}, "trained whole"),
        ([CHATS], {"counterfactual": False, "negatives": "counterfactual"}, "counterfactual=True"),
    ],
)
def test_bad_input_is_named_and_loses_no_earlier_fit(fitted, arguments, options, message):
    ours = deepcopy(fitted).set_params(**options)
    with pytest.raises(InputError, match=message):
        ours.fit(*arguments)
    assert torch.equal(weights(ours.target_), weights(fitted.target_))


def test_bad_requests_are_named(fitted):
    for call, message in [
        (lambda: DialogueGenerator().predict(CHATS), "Call fit"),
        (lambda: fitted.predict([[""]]), "blank"),
        (lambda: fitted.predict([[]]), "not lists of turns"),
        (lambda: fitted.predict(CHATS, temperature=-1), "temperature"),
        (lambda: DialogueGenerator(stand_in(), max_tokens=10**6).fit(CHATS), "Prompt 0"),
        (lambda: fitted.predict(CHATS, num_beams=10**7), "at most 200"),
        (
            lambda: DialogueGenerator(blank_writer(["ok"])).fit([["下雨了" * 3, "ok"]]),
            "most letters",
        ),
        (lambda: reward_table(fitted.rewards_.assign(human=np.nan)), "finite"),
        (lambda: score_replies([]), "no replies"),
        (lambda: score_replies(["a"], ["a", "b"]), "2 references"),
        (lambda: plot_rewards(pd.DataFrame()), "steps above 0"),
        (lambda: drop_overlaps(CHATS, threshold=0), "threshold"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def test_scores_by_hand():
    scores = score_replies(["a b a", "A b"], ["a b c", "a b"])
    assert scores["Distinct-1"] == pytest.approx(100 * 2 / 5)
    assert scores["Distinct-2"] == pytest.approx(100 * 2 / 3)
    assert scores["BLEU-2"] == pytest.approx(100 * (4 / 5 * 2 / 3) ** 0.5)
    assert score_replies(["你好你", ""]).tolist() == pytest.approx([100 * 2 / 3, 100, 1.5])


def test_near_copies_are_dropped_and_shared_greetings_are_not():
    first = ["Good morning.", "I'd like to book a table for two at eight, near the window."]
    copy = ["good morning !", "I ’ d like to book a table for two at nine , near the window ."]
    other = ["Good morning.", "Has the train to the coast left yet, or may I still catch it?"]
    assert drop_overlaps([first, copy, other, ["?"], ["?"]]) == [first, other, ["?"]]
    assert drop_overlaps([copy, other], [first]) == [other]


def test_the_reward_analysis_by_hand():
    sampled = np.tile([0.1, 0.2, 0.3], 2)
    rewards = pd.DataFrame({"step": [0, 0, 0, 1, 1, 1], "sampled": sampled, "human": sampled + 0.1})
    table = reward_table(rewards, 2)
    assert table.loc[1, "sampled"].tolist() == pytest.approx([0.2, 1 / 3, 1 / 3, 1 / 3])
    assert table.loc[2, "human"].tolist() == pytest.approx([0.3, 0, 1 / 3, 2 / 3])
    figure = plot_rewards(rewards)
    assert [line.get_label() for line in figure.axes[0].lines] == ["human", "sampled"]
    plt.close(figure)


def test_the_world_s_samples_follow_its_enumeration():
    truth, sample = all_advice(), sample_advice(20_000)
    assert np.allclose(truth.groupby("history")["chance"].sum(), 1) and len(truth) == 24 * 13
    assert np.allclose(truth.loc[truth["reply"] == SHRUG, "chance"], 0.2)
    shares = sample["reply"].value_counts(normalize=True)
    assert (shares - truth.groupby("reply")["chance"].sum() / 24).abs().max(skipna=False) < 0.01
    assert set(" ".join(sample["reply"]).split()) <= set(advice_words())


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_cuda_agrees_with_the_cpu(kind, tmp_path):
    model = kind if kind.startswith("blank") else stand_in(kind)
    if model != kind:
        model = with_weights(model._replace(network=deepcopy(model.network).cuda()), {})
    on_cuda = DialogueGenerator(model, epochs=2, **BRIEF | {"device": "cuda"}).fit(CHATS)
    assert on_cuda.target_.network.device.type == "cuda"
    first = on_cuda.rewards_.query("step == 0")
    assert np.allclose(first["human"], first["counterfactual"], atol=1e-4)
    on_cpu = DialogueGenerator.load(on_cuda.save(tmp_path / "model"), "cpu")
    assert np.allclose(on_cuda.log_probs(CHATS), on_cpu.log_probs(CHATS), atol=0.05)
