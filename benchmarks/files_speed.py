"""Datasets and checkpoints

`datasets.load` reads files that are already downloaded. It is pandas' own reader after a checksum, so it takes a little longer than pandas alone. `checkpoints` is timed on a script that is run again after its training finished, beside the same script without it.
"""

from functools import partial
from io import BytesIO
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from timing import compare, same, section

from causalnb import TDEClassifier, checkpoints, datasets
from causalnb.datasets.files import fetch


def loading(name):
    (contents,) = fetch(name).values()
    plain = {"pandas": lambda: pd.read_csv(BytesIO(contents))}
    compare(
        "`datasets.load`",
        f"{name}, {len(contents) / 1000:,.0f} kB",
        partial(datasets.load, name),
        plain,
        lambda ours, theirs: "equal" if theirs.equals(*ours.values()) else "different",
    )


def resuming(rows):
    random = np.random.default_rng(rows)
    labels = random.integers(12, size=rows)
    features = random.normal(size=(rows, 48)) + 2 * np.eye(48)[labels]

    def script():
        return TDEClassifier(alpha=1.0).fit(features, labels).predict(features)

    with TemporaryDirectory() as folder:

        def resumed():
            with checkpoints(folder):
                return script()

        compare("`checkpoints`", f"{rows:,} rows", resumed, {"training again": script}, same)


if __name__ == "__main__":
    section(__doc__)
    for name in ("prop99-covariates", "hillstrom"):
        loading(name)
    for rows in (600, 12_000):
        resuming(rows)
