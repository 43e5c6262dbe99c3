"""Tagging and entity swaps

The transformers version is `AutoModelForTokenClassification` on the same frozen MiniLM, with the same precision, candidates, steps and batch size. It predicts through the token-classification pipeline, and hides words with a hook, without intervals. Its time for the larger fits is ten times its time for a tenth of the sentences and steps. neraug and displaCy check no spans, and neraug drops no repeats.

Prediction and `entity_effects` are under 2x because both sides spend most of their time in the same encoder. `Highlights` also checks its spans.
"""

import gc
from copy import deepcopy
from functools import partial

import numpy as np
import torch
import transformers
from seqeval.metrics import classification_report
from tagging_peers import NERAUG, SPACY, displacy_marks, neraug_swaps, peer_timing
from timing import compare, gap, measure, row, section

from causalnb import (
    EntitySwapTagger,
    Highlights,
    Tagger,
    entity_effects,
    span_scores,
    swap_entities,
)
from causalnb.core.devices import inference_dtype, seeded
from causalnb.core.models import load_model
from causalnb.language.spans import check_spans, cut_words, from_bio, span_f1, to_bio
from causalnb.text.embeddings import ENGLISH_MODEL
from causalnb.worlds.newsroom import TYPES, newsroom_world, write_news

STEPS, SWAPS = 200, 4
TAGS = ["O", *(f"{side}-{label}" for label in TYPES for side in "BI")]


def news(rows, seed, coupling=0.95):
    table = write_news(newsroom_world(coupling).sample(rows, seed))
    texts = [f"{text} ({row})" for row, text in enumerate(table["text"])]  # all distinct
    return texts, check_spans(texts, table["spans"])


def as_words(texts, spans):
    cuts = list(map(cut_words, texts))
    words = [[text[a:b] for a, b in cut] for text, cut in zip(texts, cuts, strict=True)]
    return words, list(map(to_bio, cuts, spans))


class PlainTagger:
    def __init__(self, dtype):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(ENGLISH_MODEL)
        self.network = transformers.AutoModelForTokenClassification.from_pretrained(
            ENGLISH_MODEL, id2label=dict(enumerate(TAGS))
        )
        self.network.base_model.requires_grad_(False).to(dtype)
        self.network.classifier.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
        options = {"tokenizer": self.tokenizer, "aggregation_strategy": "first", "device": "cpu"}
        self.pipeline = transformers.pipeline("token-classification", self.network, **options)

    def fit(self, texts, spans):
        with seeded(0):
            self.network.classifier.reset_parameters()
        optimizer = torch.optim.AdamW(self.network.classifier.parameters(), 0.03, fused=True)
        for rows in np.random.default_rng(0).integers(len(texts), size=(STEPS, 8)):
            batch = self.tokenizer([texts[row] for row in rows], padding=True, return_tensors="pt")
            labels = torch.full_like(batch["input_ids"], -100)
            for i, encoding in enumerate(batch.encodings):
                offsets = [pair for pair in encoding.offsets if pair[1]]
                tags = [TAGS.index(tag) for tag in to_bio(offsets, spans[rows[i]])]
                labels[i, 1 : len(tags) + 1] = torch.tensor(tags)
            self.network(**batch, labels=labels).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return self

    def fit_with_swaps(self, texts, spans):
        made = list(swap_entities(texts, spans, SWAPS))
        found = self.fit(texts, spans).predict([swap.text for swap in made])
        kept = [s for s, seen in zip(made, found, strict=True) if s.spans[s.which] in seen]
        return self.fit(texts + [s.text for s in kept], spans + [s.spans for s in kept])

    def predict(self, texts):
        rows = self.pipeline(texts, batch_size=32)
        return [[(s["start"], s["end"], s["entity_group"]) for s in found] for found in rows]

    @torch.no_grad()
    def f1_without(self, texts, spans, hide):
        found = []
        for start in range(0, len(texts), 32):
            batch = self.tokenizer(texts[start : start + 32], padding=True, return_tensors="pt")
            cuts = [[pair for pair in each.offsets if pair[1]] for each in batch.encodings]
            kept = torch.ones(*batch["input_ids"].shape, 1, dtype=torch.bool)
            for i, cut in enumerate(cuts):
                tags = to_bio(cut, spans[start + i])
                kept[i, 1 : len(cut) + 1, 0] = torch.tensor([not hide(tag) for tag in tags])
            embeddings = self.network.base_model.embeddings
            with embeddings.register_forward_hook(lambda _, __, x, kept=kept: x * kept):
                best = self.network(**batch).logits.argmax(-1).tolist()
            for cut, tags in zip(cuts, best, strict=True):
                found.append(from_bio(cut, [TAGS[tag] for tag in tags[1 : len(cut) + 1]]))
        return span_f1(spans, found)

    def effects(self, texts, spans):
        rules = lambda tag: False, "O".__ne__, "O".__eq__
        return [self.f1_without(texts, spans, rule) for rule in rules]


def swaps_and_marks(corpora):
    swapped = peer_timing(NERAUG, neraug_swaps, [as_words(*each) for each in corpora], SWAPS)
    for corpus, theirs in zip(corpora, swapped, strict=True):
        ours = measure(lambda corpus=corpus: list(swap_entities(*corpus, SWAPS)))
        note = f"{len(ours.result):,} distinct sentences against {theirs.result:,}"
        row("`swap_entities`", f"{len(corpus[0]):,} sentences", ours, "neraug", theirs, note)
    for corpus, theirs in zip(corpora, peer_timing(SPACY, displacy_marks, corpora), strict=True):
        ours = measure(lambda corpus=corpus: Highlights(*corpus)._repr_html_().count("<mark"))
        note = f"{ours.result:,} marks against {theirs.result:,}"
        row("`Highlights`", f"{len(corpus[0]):,} sentences", ours, "displaCy", theirs, note)


def scores(texts, spans):
    found = [true if i % 3 else [true[0]._replace(label="place")] for i, true in enumerate(spans)]
    tags, guesses = as_words(texts, spans)[1], as_words(texts, found)[1]
    compare(
        "`span_scores`",
        f"{len(texts):,} sentences",
        partial(span_scores, spans, found),
        {"seqeval": partial(classification_report, tags, guesses, output_dict=True)},
        lambda a, b: gap(a.loc["micro avg", "f1"], b["micro avg"]["f1-score"]),
    )


def fits(kind, plain_fit):
    (tests, gold), small = news(200, 23, coupling=0), news(100, 22)
    theirs = measure(partial(plain_fit, *small), warm_up=False)
    against = f" against {span_f1(gold, theirs.result.predict(tests)):.2f}"
    for times, corpus in [(1, small), (10, news(1000, 24))]:
        tagger = kind(ENGLISH_MODEL, steps=times * STEPS, device="cpu")
        ours = measure(partial(tagger.fit, *corpus), warm_up=False)
        given = f"{len(corpus[0]):,} sentences, {times * STEPS:,} steps"
        note = f"F1 {tagger.score(tests, gold):.2f}{against * (times == 1)}"
        row(f"`{kind.__name__}`.fit", given, ours, "transformers", theirs.scaled(times), note)
    return tagger


def predictions(tagger, plain, rows, precision=""):
    texts, gold = news(rows, 25, coupling=0)
    compare(
        "`Tagger`.predict",
        f"{rows:,} sentences{precision}",
        partial(tagger.predict, texts),
        {"transformers pipeline": partial(plain.predict, texts)},
        lambda *found: "F1 {:.2f} against {:.2f}".format(*(span_f1(gold, f) for f in found)),
        warm_up=rows < 100,
    )


def effects(tagger, plain, rows):
    corpus = news(rows, 26, coupling=0)
    compare(
        "`entity_effects`",
        f"{rows:,} sentences",
        partial(entity_effects, tagger, *corpus),
        {"transformers": partial(plain.effects, *corpus)},
        lambda a, b: f"entity {a.entity.value:+.2f} against {b[1] - b[0]:+.2f}",
        warm_up=False,
    )


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    gc.freeze()  # or a sweep of torch's objects is charged to whichever call it falls in
    section(__doc__)
    swaps_and_marks(corpora := [news(500, 20), news(10_000, 21)])
    for corpus in corpora:
        scores(*corpus)
    EntitySwapTagger(steps=2, device="cpu").fit(*news(9, 0))  # loads the model and the optimiser
    plain = PlainTagger(inference_dtype(torch.device("cpu")))
    fits(EntitySwapTagger, plain.fit_with_swaps)
    fits(Tagger, plain.fit)
    tagger = Tagger(ENGLISH_MODEL, steps=STEPS, device="cpu").fit(*news(100, 22))
    for rows in (10, 1000):
        predictions(tagger, plain, rows)
    exact = PlainTagger(torch.float32)
    exact.network.classifier.load_state_dict(plain.network.classifier.state_dict())
    wide = deepcopy(tagger).set_params(
        model=load_model(ENGLISH_MODEL, "text", "cpu", torch.float32)
    )
    predictions(wide, exact, 200, ", float32")
    for rows in (20, 1000):
        effects(tagger, plain, rows)
