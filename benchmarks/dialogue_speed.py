"""Dialogue

COPT's authors' code needs Python 2, so `fit` stands beside a plain COPT loop on `generate`, with the same networks and losses. Both start from cached maximum-likelihood weights, and the discriminator takes three steps for each of the policy's. The dialogues are from the advice world. The texts that are scored and compared are made of random words.

`fit` misses 2x because both sides take the same steps of the discriminator and of the policy, and only the writing differs. The LSTM's replies are a few words long, so `predict` saves little by dropping those that have ended. `drop_overlaps` spends most of its time on cutting the texts into words and looking each up.
"""

import os
import re
from copy import deepcopy
from functools import partial
from itertools import pairwise
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch
from matplotlib import pyplot as plt
from sacrebleu.metrics import BLEU
from timing import compare, gap, measure, row, same, section

from causalnb import DialogueGenerator, drop_overlaps, plot_rewards, reward_table, score_replies
from causalnb.generation.adversarial import new_discriminator
from causalnb.generation.dialogue import policy_loss, regs_loss
from causalnb.generation.reply_tokens import reply_rows
from causalnb.generation.speakers import is_blank
from causalnb.generation.token_batches import padded, with_mask
from causalnb.worlds.advice import sample_advice


def write(network, prompts, length, **search):
    tokens = network.generate(**with_mask(prompts), max_new_tokens=length, **search)[:, 1:]
    ends = (tokens == network.generation_config.eos_token_id).long()
    return tokens.masked_fill(ends.cumsum(1) > ends, -100)


def replay(mu, pi, prompts, human, length):
    """All of the noise at once, as Gumbel variables that are truncated at the winner's."""
    with torch.no_grad():
        log_p = mu(**with_mask(prompts), labels=human).logits.log_softmax(-1)
    rows, seen, vocabulary = log_p.shape
    noise = -torch.empty(rows, length, vocabulary).exponential_().log()
    top = -torch.empty(rows, seen, 1).exponential_().log()
    totals = -torch.logaddexp(-top, -log_p - noise[:, :seen])
    totals.scatter_(2, human.clamp(min=0)[..., None], top + 1e-4)
    noise[:, :seen] = torch.where(human[..., None] >= 0, totals - log_p, noise[:, :seen])
    lucky = [lambda tokens, logits: logits + noise[:, tokens.shape[1] - 1]]
    return write(pi, prompts, length, logits_processor=lucky)


def plain_copt(start, data, steps, warm_up, rate):
    """Returns the mean reward a token of the replays."""
    mu, pi = start.behaviour_.network, deepcopy(start.behaviour_.network)
    weights = [pi.get_parameter(name).requires_grad_() for name in start._trained]
    judge, generator = new_discriminator(start.behaviour_), torch.Generator().manual_seed(0)
    learn, judging = torch.optim.Adam(weights, rate), torch.optim.Adam(judge.parameters(), 2e-3)
    every = start.prompts(data["history"]), reply_rows(start.behaviour_, data["reply"])
    earned = []
    for step in range(-warm_up, 3 * steps):
        rows = torch.randperm(len(data))[: start.batch_size]
        prompts, human = (padded([part[row] for row in rows], mu.device) for part in every)
        fake = write(pi, prompts, start.max_tokens, do_sample=True, top_k=0)
        real_odds, fake_odds = judge(prompts, human, fake)
        loss = regs_loss(real_odds, human >= 0, True, generator)
        (loss + regs_loss(fake_odds, fake >= 0, False, generator)).backward()
        judging.step()
        judging.zero_grad()
        if step >= 0 and step % 3 == 2:
            said = replay(mu, pi, prompts, human, start.max_tokens)
            rewards, present = judge(prompts, said)[0].sigmoid().detach(), said >= 0
            log_p = pi(**with_mask(prompts), labels=said).logits.log_softmax(-1)
            chosen = log_p.gather(2, said.clamp(min=0)[..., None])[..., 0]
            policy_loss(chosen, rewards, present).backward()
            torch.nn.utils.clip_grad_norm_(weights, 5.0)
            learn.step()
            learn.zero_grad()
            earned.append(((rewards * present).sum(1) / present.sum(1)).mean())
    return np.mean(earned)


def plain_replies(speaker, histories):
    (network, tokenizer), prompts, found = speaker.target_, speaker.prompts(histories), []
    size = speaker.batch_size * (8 if is_blank(speaker.model) else 1)  # as ours
    for at in range(0, len(prompts), size):
        batch = padded(prompts[at : at + size], network.device)
        tokens = write(network, batch, speaker.max_tokens, num_beams=5, min_new_tokens=1)
        found += tokenizer.batch_decode(tokens.clamp(min=0), skip_special_tokens=True)
    return found


def speaking(label, dialogues, steps, rate, asked, **options):
    data, options = sample_advice(dialogues, seed=11), options | {"device": "cpu", "max_tokens": 16}
    fitted = {}

    def fit(steps):
        speaker = DialogueGenerator(
            steps=steps, warm_up=2 * steps, adversarial_rate=rate, **options
        )
        fitted[steps] = speaker.fit(data["history"], data["reply"])
        return speaker

    fit(0).predict([["hello"]])  # fills the cache, and sets up the kernels
    compare(
        "`DialogueGenerator` fit",
        f"{label}, {dialogues:,} dialogues, {steps} step" + "s" * (steps > 1),
        lambda: fit(steps).rewards_["counterfactual"].mean(),
        {"COPT on `generate`": lambda: plain_copt(fit(0), data, steps, 2 * steps, rate)},
        "replays earn {:.2f} and {:.2f}".format,
        warm_up=False,
    )
    histories = sample_advice(asked, seed=12)["history"]
    ours, plain = (
        partial(f, fitted[steps], histories) for f in (DialogueGenerator.predict, plain_replies)
    )
    given = f"{label}, {asked:,} histories, 5 beams"
    compare("`DialogueGenerator` predict", given, ours, {"`generate`": plain}, same, warm_up=False)


def chatter(count, seed):
    rng = np.random.default_rng(seed)
    words = np.array(["".join(letters) for letters in rng.choice([*"aeioubdklmnrst"], (9000, 5))])
    sizes = rng.integers(4, 20, count)
    parts = np.split(words[rng.zipf(1.3, sizes.sum()) % len(words)], sizes.cumsum()[:-1])
    return [" ".join(part).capitalize() + "." for part in parts]


def plain_scores(replies, references):
    said, wanted = (
        [re.findall(r"\w+|[^\w\s]", t.lower()) for t in ts] for ts in (replies, references)
    )
    grams = [w for each in said for w in each], [g for each in said for g in pairwise(each)]
    metric = BLEU(tokenize="none", force=True)
    found = metric.corpus_score([*map(" ".join, said)], [[*map(" ".join, wanted)]])
    two = found.bp * (found.precisions[0] * found.precisions[1]) ** 0.5
    return [
        *(100 * len(set(g)) / len(g) for g in grams),
        two,
        found.score,
        len(grams[0]) / len(said),
    ]


def plain_overlaps(dialogues):
    seen, kept = set(), []
    for turns in dialogues:
        words = re.findall(r"\w+", " ".join(turns).lower())
        runs = set(zip(*(words[at:] for at in range(6)), strict=False))
        if len(runs & seen) < 0.25 * len(runs):
            kept.append(turns)
            seen |= runs
    return kept


def plain_table(rewards):
    stages = rewards["step"] * 5 // (rewards["step"].max() + 1)
    thirds = (
        rewards.groupby(stages)["sampled"].quantile([1 / 3, 2 / 3]).unstack().to_numpy()[stages]
    )
    values = rewards[["human", "counterfactual", "sampled"]]
    low, high = values.lt(thirds[:, 0], axis=0), values.ge(thirds[:, 1], axis=0)
    parts = {"mean": values, "low": low, "middle": ~(low | high), "high": high}
    return pd.concat(parts, axis=1).groupby(stages).mean().stack()


if __name__ == "__main__":
    section(__doc__)
    torch.manual_seed(0)
    with TemporaryDirectory() as os.environ["CAUSALNB_CACHE"]:
        DialogueGenerator("blank-lstm", epochs=1, steps=1, warm_up=1).fit([["a", "b"]])
        speaking("LSTM", 200, 10, 1e-4, 20, model="blank-lstm")
        speaking("LSTM", 5000, 25, 1e-4, 2000, model="blank-lstm", epochs=1)
        settings = {"epochs": 1, "layers": 2, "batch_size": 8}
        speaking("flan-t5-small", 16, 1, 1e-5, 24, model="google/flan-t5-small", **settings)
    for size in (100, 20_000):
        texts = chatter(size, 1), chatter(size, 1)[: size // 2] + chatter(size // 2, 2)
        peers = {"sacreBLEU and sets": partial(plain_scores, *texts)}
        compare("`score_replies`", f"{size:,} replies", partial(score_replies, *texts), peers)
    for size in (100, 20_000):
        turns = chatter(6 * size, 3)
        chats = [
            turns[at : at + 6] for at in np.random.default_rng(4).integers(5 * size, size=size)
        ]
        peers = {"a set of runs": partial(plain_overlaps, chats)}
        compare(
            "`drop_overlaps`", f"{size:,} dialogues", partial(drop_overlaps, chats), peers, same
        )
    plt.rcParams["figure.max_open_warning"] = 0
    for steps in (10, 1000):
        values = np.random.default_rng(5).beta([5, 2, 3], 3, (32 * steps, 3))
        rewards = pd.DataFrame(values, columns=["human", "sampled", "counterfactual"])
        rewards["step"], given = np.arange(steps).repeat(32), f"{steps:,} steps"
        peers = {"pandas": partial(plain_table, rewards)}
        compare("`reward_table`", given, partial(reward_table, rewards), peers)
        drawn = measure(partial(plot_rewards, rewards))
        means = [line.get_ydata() for line in drawn.result.axes[0].lines]
        accuracy = gap(np.transpose(means).ravel(), plain_table(rewards)["mean"])
        row("`plot_rewards`", given, drawn, "", None, accuracy)
        plt.close("all")
