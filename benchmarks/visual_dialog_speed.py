"""Visual dialog

Each round has 100 options. The plain R3 compares every pair of options in one batched operation. The plain rankers share our network and its training. One encodes each distinct text once with transformers, in float32 and sorted by length; the other encodes each option wherever it stands. Each distinct option is in about five lists, as in the VisDial subsets. Ours starts with an empty cache.

A ranker's time is nearly all the encoder's. Beside the first plain ranker, our gain comes mostly from bfloat16, and needs a processor that has it.
"""

from functools import partial
from unittest import mock

import numpy as np
import pandas as pd
import torch
from scipy.stats import rankdata
from sklearn.metrics import ndcg_score
from timing import cold, compare, gap, section

from causalnb import AnswerRanker, ndcg, reciprocal_rank, relevance_loss
from causalnb.core.models import load_model
from causalnb.vision import dialog_encoding

WORDS = ["yes", "no", "it", "is", "a", "red", "small", "dog", "man", "tree", "two", "maybe"]


def random_rounds(rounds):
    random = np.random.default_rng(rounds)
    relevance = random.integers(1, 6, (rounds, 100)) / 5 * (random.random((rounds, 100)) < 0.12)
    relevance[:, 0] = 1
    return random.normal(size=(rounds, 100)), relevance, random.integers(100, size=rounds)


def scores(rounds):
    s, r, correct = random_rounds(rounds)
    counts, given = np.count_nonzero(r, 1), f"{rounds:,} rounds"

    def scikit_learn():  # it takes one cut-off a call; ignoring ties is its fast path
        parts = ((k, counts == k) for k in np.unique(counts))
        return sum(
            rows.mean() * ndcg_score(r[rows], s[rows], k=k, ignore_ties=True) for k, rows in parts
        )

    compare(
        "`ndcg`", given, lambda: ndcg(s, r).mean(), {"scikit-learn, ignoring ties": scikit_learn}
    )
    peers = {"SciPy `rankdata`": lambda: 1 / rankdata(-s, axis=1)[np.arange(rounds), correct]}
    compare("`reciprocal_rank`", given, lambda: reciprocal_rank(s, correct), peers)


def losses(rounds):
    s, r = (torch.tensor(values).float() for values in random_rounds(rounds)[:2])
    s.requires_grad_()

    def pairwise():
        rivals = (r[:, None] < r[..., None]) | torch.eye(100, dtype=torch.bool)
        return ((s[:, None].where(rivals, -1e4).logsumexp(-1) - s) * (r > 0)).sum()

    compare(
        "`relevance_loss` and its gradient",
        f"{rounds:,} rounds",
        lambda: torch.autograd.grad(relevance_loss(s, r).sum(), s)[0],
        {"all pairs": lambda: torch.autograd.grad(pairwise(), s)[0]},
    )


def random_dialogs(rounds):
    """The chosen option repeats the question."""
    random = np.random.default_rng(rounds)
    pool = [" ".join(random.choice(WORDS, random.integers(3, 6))) for _ in range(20 * rounds)]
    options = [random.choice(pool, 100, replace=False).tolist() for _ in range(rounds)]
    table = {"question": [listed[0] for listed in options], "options": options, "correct": 0}
    return pd.DataFrame({"dialog": np.arange(rounds) // 10, **table})


@torch.no_grad()
def plain_encoding(texts, model, device):
    network, tokenizer = load_model(model, "text", device, torch.float32)
    order, means = np.argsort(list(map(len, texts))), []
    for start in range(0, len(texts), 64):
        part = [texts[row] for row in order[start : start + 64]]
        batch = tokenizer(part, padding=True, return_tensors="pt")
        mask = batch["attention_mask"][..., None]
        means.append((network(**batch).last_hidden_state * mask).sum(1) / mask.sum(1))
    return torch.cat(means).numpy()[order.argsort()]


def plainly(call):
    return mock.patch.object(dialog_encoding, "encode_texts", plain_encoding)(lambda: call())


def chances(ranker, dialogs):
    return torch.tensor(np.stack(ranker.decision_function(dialogs))).softmax(1)


def ranking(rounds):
    dialogs, new, warm_up = random_dialogs(rounds), random_dialogs(rounds + 2), rounds < 50
    ranked = {}

    def fit():
        return AnswerRanker(epochs=3, device="cpu").fit(dialogs)

    def held_out(ours, theirs):
        ranked["ours"], few = ours, new[:3]
        both = cold(partial(ours.score, few))(), plainly(partial(theirs.score, few))()
        return "held-out MRR {:.2f} and {:.2f}".format(*both)

    name, peer = "`AnswerRanker`", "each distinct text once"
    compare(
        f"{name}: fit",
        f"{rounds} rounds",
        cold(fit),
        {peer: plainly(fit)},
        held_out,
        warm_up=warm_up,
    )
    rank = partial(chances, ranked["ours"], new)
    peers = [(peer, plainly(rank))]
    if warm_up:  # trailing spaces make every option distinct, and the tokenizer drops them
        options = new["options"].explode()
        spaced = options + options.groupby(options.to_numpy()).cumcount().map(" ".__mul__)
        unshared = new.assign(options=spaced.groupby(level=0).agg(list))
        peers.append(
            ("each option where it stands", cold(partial(chances, ranked["ours"], unshared)))
        )
    for peer in peers:
        compare(f"{name}: rank", f"{len(new)} rounds", cold(rank), dict([peer]), gap, warm_up=False)


if __name__ == "__main__":
    section(__doc__)
    for size in (150, 100_000):
        scores(size)
    for size in (16, 1280):
        losses(size)
    for size in (12, 120):
        ranking(size)
