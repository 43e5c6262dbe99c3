"""Times CausalNLP for text_effect_speed.py."""

import json
import sys
from pathlib import Path

import pandas as pd
from causalnlp import CausalInferenceModel
from causalnlp.core.causalbert import CausalBertModel
from timing import measure

BATCH = 16


def causalbert(table, tokens, epochs):
    """The time for each text. Every batch is padded to the same size, so one stands for all."""
    texts, treatment, outcome = (table[name][:BATCH].tolist() for name in ("text", "t", "y"))
    model, none = CausalBertModel(batch_size=BATCH, max_length=tokens), [0] * BATCH
    model.train(texts[:2], none[:2], [0, 1], [0, 1], epochs=1)
    loading, epoch, prediction = (
        measure(call, warm_up=False)
        for call in (
            lambda: model.build_dataloader(texts, none),  # mostly loading the tokenizer
            lambda: model.train(texts, none, treatment, outcome, epochs=1),
            lambda: model.estimate_ate(none, texts),
        )
    )
    seconds = epochs * epoch.seconds + prediction.seconds - (epochs + 1) * loading.seconds
    return seconds / BATCH, epoch.mebibytes


def word_counts(table):
    model = CausalInferenceModel(
        table, treatment_col="t", outcome_col="y", text_col="text", verbose=0
    )
    return float(model.fit().estimate_ate()["ate"])


table = pd.read_json(Path(sys.argv[1]))
timings = {"words": measure(lambda: word_counts(table), warm_up=False)}
print(json.dumps(timings | {"long": causalbert(table, 128, 3), "short": causalbert(table, 16, 1)}))
