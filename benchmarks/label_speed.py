"""Model labels

`corrected_mean` and `corrected_regression` stand beside ppi-python 0.2.3, with both intervals shown. It has no effect with a labelled treatment, so `corrected_effect` stands beside a plain version in scikit-learn: over five folds, a tuned logistic guess at the label and doubly robust scores on splines of the confounders, corrected by the gold rows. The labellers read distinct reviews, and accuracy is against the truth: ours, then the peer's. `ZeroShotLabeller` stands beside transformers' pipeline in batches of 32, which keeps to float32 where ours takes bfloat16 if the processor has it. `LanguageModelLabeller` stands beside padded batches of the same prompts through the same SmolLM2-135M. Slow peers are timed on a part of the texts, and scaled. The other plain versions are pandas' `str.contains`, `sample` with `to_csv`, and `read_csv` with `join`.

Rows under 2x: on a large table, `corrected_effect` and its plain version both spend theirs on curved terms and logistic fits. `LanguageModelLabeller` reads the examples once, but both sides run the network on every text. `WordList` normalises each text and splits it into words in Python, so that it also matches other scripts, ligatures and curly apostrophes; the plain version is one regular expression. `coding_sample` also guards each cell against being run as a formula and gives it a checksum. `read_coded` also works out the file's encoding and separator, and checks that no row is skipped or has moved.
"""

import json
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
from timing import Timing, compare, measure, row, same, section

# This file also runs in the peer's environment, so it imports each library where it is used.
SIZES = [(3_000, 300), (100_000, 1_000), (1_000_000, 5_000)]
TERMS = ["t", "a", "b", "c"]
STATEMENT, QUESTION = "The writer is pleased.", "Is the writer pleased?"
EXAMPLES = {"I adore this lamp.": True, "It broke within a day.": False}
WORDS = ["great", "love", "excellent", "perfect", "well made", "wonderful", "best", "happy"]
Calls = dict[str, Callable[[], Any]]


def table(rows: int, gold: int) -> pd.DataFrame:
    """The mean of y is 0.5 and the slope of t is 1. The model overstates y where t is 1."""
    random = np.random.default_rng(rows + 1)
    z, t = random.normal(size=(rows, 3)), random.integers(2, size=rows)
    y = t + z.sum(1) + random.normal(size=rows)
    model = y + 0.5 * t + random.normal(0, 0.7, rows)
    y[gold:] = np.nan
    return pd.DataFrame(z, columns=TERMS[1:]).assign(t=t, y=y, model=model)


def ours(data: pd.DataFrame, gold: int) -> Calls:
    from causalnb import corrected_mean, corrected_regression

    y, model = data["y"].to_numpy(), data["model"].to_numpy()

    def slope() -> Any:
        found = corrected_regression(data, "y", TERMS, predicted={"y": "model"})
        return found.at["t", "low"], found.at["t", "high"]

    return {"mean": lambda: corrected_mean(y, model).ci, "regression": slope}


def theirs(data: pd.DataFrame, gold: int) -> Calls:
    from ppi_py import ppi_mean_ci, ppi_ols_ci

    x, y, model = (part.to_numpy() for part in (data[TERMS].assign(one=1.0), data.y, data.model))
    known = y[:gold], model[:gold]

    def slope() -> Any:
        return np.array(ppi_ols_ci(x[:gold], *known, x[gold:], model[gold:], 0.05, coord=0))[:, 0]

    return {"mean": lambda: ppi_mean_ci(*known, model[gold:], 0.05), "regression": slope}


def corrections(library: Callable[[pd.DataFrame, int], Calls]) -> list[Any]:
    return [
        [task, rows, gold, (*timing[:2], np.ravel(timing.result).tolist())]
        for rows, gold in SIZES
        for task, call in library(table(rows, gold), gold).items()
        for timing in [measure(call)]
    ]


def intervals(*both: Any) -> str:
    return "; ".join("[{:.3f}, {:.3f}]".format(*each) for each in both)


def plain_effect(data: pd.DataFrame) -> Any:
    from sklearn.linear_model import LogisticRegression, LogisticRegressionCV, Ridge
    from sklearn.model_selection import KFold
    from sklearn.preprocessing import SplineTransformer

    x = SplineTransformer(n_knots=8, knots="quantile").fit_transform(data[TERMS[1:]])
    t, y, gold = data["t"].to_numpy(), data["y"].to_numpy(), data["t"].notna().to_numpy()
    clues, folds = (
        data[["model", "y", *TERMS[1:]]].to_numpy(),
        KFold(5, shuffle=True, random_state=0),
    )
    tuned = LogisticRegressionCV(
        Cs=3, cv=folds, l1_ratios=[0], scoring="neg_log_loss", use_legacy_attributes=False
    )
    guess = tuned.fit(clues[gold], t[gold]).predict_proba(clues)[:, 1]
    share, scores = np.where(gold, t, guess), np.empty((2, len(y)))
    for rest, own in folds.split(x):
        weights = 1 - share[rest], share[rest]
        twice, arms = np.tile(x[rest], (2, 1)), np.repeat([0, 1], len(rest))
        model = LogisticRegression().fit(twice, arms, np.concatenate(weights))
        chance = model.predict_proba(x[own])[:, 1]
        zero, one = (Ridge().fit(x[rest], y[rest], each).predict(x[own]) for each in weights)
        scores[:, own] = one - zero + [(zero - y[own]) / (1 - chance), (y[own] - one) / chance]
    corrected = scores[0] + (guess + (share - guess) / gold.mean()) * (scores[1] - scores[0])
    return corrected.mean() + np.array([-1.96, 1.96]) * corrected.std() / np.sqrt(len(y))


def effect(rows: int, gold: int) -> None:
    from causalnb import corrected_effect

    random = np.random.default_rng(rows)
    z = random.normal(size=(rows, 3))
    t = 1.0 * (z[:, 0] + 2 * random.logistic(size=rows) > 0)
    data = pd.DataFrame(z, columns=TERMS[1:]).assign(
        t=np.where(np.arange(rows) < gold, t, np.nan),
        y=t + z[:, 0] + np.sin(z[:, 1]) + random.normal(size=rows),
        model=t + random.normal(0, 0.4, rows),
    )
    options = {"predicted": {"t": "model"}, "confounders": TERMS[1:]}
    compare(
        "`corrected_effect`",
        f"{rows:,} rows, {gold:,} gold",
        lambda: corrected_effect(data, "t", "y", **options).ci,
        {"plain": lambda: plain_effect(data)},
        lambda *both: f"{intervals(*both)}; truth 1",
    )


def coding(reviews: pd.DataFrame, folder: Path) -> None:
    from causalnb import coding_sample, read_coded

    paths, given = (folder / f"{len(reviews)}-{n}.csv" for n in count()), f"300 of {len(reviews):,}"

    def plain_sample() -> Path:
        drawn = reviews[["text"]].take(np.random.default_rng(0).permutation(len(reviews))[:300])
        drawn.assign(coded="").to_csv(path := next(paths), encoding="utf-8-sig")
        return path

    def sample() -> Path:
        return coding_sample(reviews, "text", next(paths))

    def same_texts(*files: Path) -> str:
        return same(*(pd.read_csv(path)["text"] for path in files))

    compare("`coding_sample`", f"{given} reviews", sample, {"plain": plain_sample}, same_texts)
    mine, plain = sample(), plain_sample()
    for path in (mine, plain):
        pd.read_csv(path).assign(coded=np.arange(300) % 3).to_csv(path, index=False)
    compare(
        "`read_coded`",
        f"{given} reviews",
        lambda: read_coded(reviews, "text", mine),
        {"plain": lambda: reviews.join(pd.read_csv(plain, index_col=0)["coded"])},
        lambda *tables: same(*(each["coded"].fillna(-1) for each in tables)),
    )


def word_list(texts: pd.Series) -> None:
    from causalnb import WordList, label_texts

    compare(
        "`label_texts`, `WordList`",
        f"{len(texts):,} reviews",
        lambda: label_texts(texts, WordList(WORDS)),
        {"plain": lambda: texts.str.contains(rf"\b(?:{'|'.join(WORDS)})\b", case=False)},
        same,
    )


def plain_yes_chances(model: Any, tokenizer: Any, texts: list[str]) -> list[float]:
    import torch

    def turn(text: str, answer: bool) -> list[dict[str, str]]:
        asked = {"role": "user", "content": f'"{text}"\n{QUESTION} Answer Yes or No.'}
        return [asked, {"role": "assistant", "content": "Yes" if answer else "No"}]

    shown = [message for example in EXAMPLES.items() for message in turn(*example)]
    chats = [[*shown, turn(text, False)[0]] for text in texts]
    prompts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    batch = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    with torch.inference_mode():
        logits = model(**batch, logits_to_keep=1, use_cache=False).logits[:, -1].float()
    yes, no = (
        logits[:, tokenizer.convert_tokens_to_ids([word, word.lower()])].logsumexp(-1)
        for word in ("Yes", "No")
    )
    return (yes - no).sigmoid().tolist()


def labelling(
    labeller: Any, beside: str, peer: Any, reviews: pd.DataFrame, sizes: list[int], part: int
) -> Timing:
    """Print a row for each size, and return the peer's time on the `part` that it reads."""
    from causalnb import label_texts

    texts = reviews["text"].tolist()
    labeller(texts[-1]), peer(texts[-1:])
    for size in sizes:
        read = min(size, part)
        mine = measure(partial(label_texts, texts[:size], labeller, cache=False), warm_up=False)
        other = measure(partial(peer, texts[:read]), warm_up=False)
        truth = reviews["perceived"].to_numpy()[:read]
        right = (np.mean((np.array(t.result)[:read] > 0.5) == truth) for t in (mine, other))
        accuracy = "{:.0%}; {:.0%} right of {}".format(*right, read)
        call = f"`label_texts`, `{type(labeller).__name__}`"
        row(call, f"{size:,} reviews", mine, beside, other.scaled(size / read), accuracy)
    return other


def model_labellers(reviews: pd.DataFrame) -> None:
    from transformers import pipeline

    from causalnb import LanguageModelLabeller, ZeroShotLabeller, label_texts

    judge = pipeline("zero-shot-classification", "cross-encoder/nli-MiniLM2-L6-H768", device="cpu")

    def by_pipeline(texts: list[str]) -> list[float]:
        found = judge(texts, [STATEMENT], hypothesis_template="{}", batch_size=32)
        return [answer["scores"][0] for answer in found]

    labeller: Any = ZeroShotLabeller(STATEMENT, device="cpu")
    peer = labelling(labeller, "pipeline", by_pipeline, reviews, [16, 1_000], 96)
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, CAUSALNB_CACHE=folder):
        first = label_texts(reviews["text"][:96], labeller)
        again = measure(lambda: label_texts(reviews["text"][:96], labeller), warm_up=False)
    saved = f"{same(first, again.result)} to the first"
    row("`label_texts`, answers saved", "96 reviews", again, "pipeline", peer, saved)
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    labeller = LanguageModelLabeller(QUESTION, name, examples=EXAMPLES, device="cpu")
    plain = partial(plain_yes_chances, labeller.model.network, labeller.model.tokenizer)
    labelling(labeller, "plain", plain, reviews, [4, 100], 16)


def main() -> None:
    from peers import run_peer

    from causalnb.worlds.reviews import review_world

    peer = run_peer(["ppi-python"], Path(__file__), "peer")
    section(__doc__)
    for (task, rows, gold, mine), (*_, other) in zip(corrections(ours), peer, strict=True):
        given, both = f"{rows:,} rows, {gold:,} gold", intervals(mine[2], other[2])
        row(f"`corrected_{task}`", given, Timing(*mine), "ppi-python", Timing(*other), both)
    effect(1_000, 200)
    effect(30_000, 1_000)
    reviews = review_world().sample(30_000, seed=7, reveal=True)
    with tempfile.TemporaryDirectory() as folder:
        for size in (500, 30_000):
            coding(reviews[:size], Path(folder))
            word_list(reviews["text"][:size])
    model_labellers(reviews.drop_duplicates("text"))


if __name__ == "__main__":
    print(json.dumps(corrections(theirs))) if sys.argv[1:] else main()
