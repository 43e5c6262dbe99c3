"""A million rows

`estimate_effect` with five confounders (three for `stratify`) and a true effect of 2. Each case is a new process, and memory is its whole peak, the table and the imports included; the limit is 2 GB. Matching, mediation and the default learner take their intervals from a formula. Forcing a bootstrap on the default learner repeats its fit for every draw.
"""

import json
import resource
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import expit
from timing import Timing, row, section

from causalnb import estimate_effect, estimate_mediation


def one_estimate(rows: int, method: str, learner: str) -> None:
    random = np.random.default_rng(1)
    z = random.normal(size=(rows, 5))
    z = z[:, :3].round().clip(-1, 1) if method == "stratify" else z
    t = random.random(rows) < expit(0.3 * z.sum(1))
    data = pd.DataFrame(z).assign(t=t, y=2 * t + z.sum(1) + random.normal(size=rows))
    draws = 200 if learner == "linear" and method not in ("matching", "mediation") else None
    options = {"method": method, "learner": learner, "bootstrap": draws}
    estimate = partial(estimate_effect, data, "t", "y", **options)
    if method == "mediation":
        data["m"] = t + random.normal(size=rows)
        data["y"] += data["m"] - t
        estimate = partial(estimate_mediation, data, "t", "y", "m")
    start = time.process_time()
    fit = estimate(confounders=range(z.shape[1]))
    seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    answer = f"{fit.value:.3f} [{fit.ci[0]:.3f}, {fit.ci[1]:.3f}]"
    print(json.dumps([seconds, peak, [draws or 0, answer]]))


def main() -> None:
    section(__doc__)
    methods = ["stratify", "regression", "ipw", "aipw", "matching", "mediation"]
    for method, learner in [*((method, "linear") for method in methods), ("aipw", "auto")]:
        for rows in (100_000, 1_000_000):
            printed = subprocess.check_output(
                [sys.executable, __file__, str(rows), method, learner]
            )
            timing = Timing(*json.loads(printed))
            draws, answer = timing.result
            call = f"`estimate_effect`, {method}, {learner}"
            call = "`estimate_mediation`" if method == "mediation" else call
            row(call, f"{rows:,} rows, {draws} draws", timing, "", None, answer)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        one_estimate(int(sys.argv[1]), *sys.argv[2:])
    else:
        main()
