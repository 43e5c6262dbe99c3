"""Start-up and commands

Each is a new process, so time includes the imports, and memory is the whole peak of its largest process. The target for start-up is 10x. `causalnb effect` reads a CSV file with five confounders and a true effect of 2, beside a script that gives DoWhy's doubly robust estimator the same file, linear learners and 200 bootstrap draws.

`causalnb run` is papermill with checks before it and a scoreboard after, so it cannot be faster: the lesson's own code takes the time. `causalnb sample` imports pandas, like its plain version, and then reads the file with checks of its encoding, header and rows. `causalnb fetch` waits on the network, so only its planning is timed.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from timing import measure_command, row, section

PYTHON = sys.executable
COMMAND = Path(PYTHON).with_name("causalnb")
LESSONS = Path(__file__).resolve().parents[1] / "nbs"
CONFOUNDERS = [f"z{i}" for i in range(5)]
DOWHY = f"""import sys, dowhy, numpy, pandas
model = dowhy.CausalModel(pandas.read_csv(sys.argv[1]), "t", "y", common_causes={CONFOUNDERS})
fit = model.estimate_effect(
    model.identify_effect(), "backdoor.doubly_robust", confidence_intervals="bootstrap",
    effect_modifiers=[], method_params=dict(num_simulations=200))
print(fit.value, *numpy.ravel(fit.get_confidence_intervals()))"""
SAMPLE = """import sys, pandas
table = pandas.read_csv(sys.argv[1]).sample(300, random_state=0)
table[["review"]].assign(coded="").to_csv(sys.argv[2])"""
READ = """import sys, nbformat, pathlib
for path in pathlib.Path(sys.argv[1]).glob("*/*.ipynb"):
    if "causalnb" in (notebook := nbformat.read(path, 4)).metadata:
"""
STUDENT = f"""from nbgrader.preprocessors import ClearOutput, ClearSolutions
{READ}        for step in (ClearSolutions(), ClearOutput()):
            notebook = step.preprocess(notebook, dict())[0]
        nbformat.write(notebook, pathlib.Path(sys.argv[2], path.name))"""


def start_up():
    dowhy = measure_command(PYTHON, "-c", "import dowhy")
    for name, command in [
        ("import causalnb", [PYTHON, "-c", "import causalnb"]),
        ("causalnb --help", [COMMAND, "--help"]),
    ]:
        row(f"`{name}`", "", measure_command(*command), "`import dowhy`", dowhy, "")


def on_a_file(file, rows):
    random = np.random.default_rng(rows)
    z = random.normal(size=(rows, 5))
    t = 0.3 * z.sum(1) + random.logistic(size=rows) > 0
    table = pd.DataFrame(z, columns=CONFOUNDERS).assign(t=t, y=2 * t + z.sum(1))
    table["y"] += random.normal(size=rows)
    table.assign(review=[f"Order {n} came late." for n in range(rows)]).to_csv(file, index=False)
    question = ["--treatment", "t", "--outcome", "y", "--confounders", ",".join(CONFOUNDERS)]
    ours = measure_command(COMMAND, "effect", file, *question, "--learner", "linear", "--json")
    theirs = measure_command(PYTHON, "-c", DOWHY, file, repeats=1)
    found, shown = json.loads(ours.result), "{:.2f} [{:.2f}, {:.2f}]".format
    answers = shown(found["value"], *found["ci"]), shown(*map(float, theirs.result.split()[-3:]))
    row("`causalnb effect`", f"{rows:,} rows", ours, "DoWhy", theirs, " and ".join(answers))
    ours = measure_command(COMMAND, "sample", file, "--text", "review", "--out", "{}/sample.csv")
    theirs = measure_command(PYTHON, "-c", SAMPLE, file, "{}/sample.csv")
    row("`causalnb sample`", f"{rows:,} rows", ours, "pandas", theirs, "")


def course():
    ours = measure_command(COMMAND, "list")
    theirs = measure_command(PYTHON, "-c", READ + "        print(path.stem)", LESSONS)
    counts = [len(each.result.splitlines()) for each in (ours, theirs)]
    row(
        "`causalnb list`", "the course", ours, "nbformat", theirs, "{} and {} found".format(*counts)
    )
    ours = measure_command(COMMAND, "init", "{}", "--student")
    theirs = measure_command(PYTHON, "-c", STUDENT, LESSONS, "{}")
    row("`causalnb init`", "student edition", ours, "nbgrader", theirs, "")
    ours = measure_command(COMMAND, "fetch", "backdoor", "--size", "full", "--dry-run")
    row("`causalnb fetch`", "a dry run", ours, "", None, "")
    lesson = LESSONS / "foundations" / "frontdoor.ipynb"
    ours = measure_command(COMMAND, "run", lesson.stem, "--out", "{}", repeats=1)
    theirs = measure_command(PYTHON, "-m", "papermill", lesson, "{}/out.ipynb", repeats=1)
    row("`causalnb run`", lesson.stem, ours, "papermill", theirs, "")


if __name__ == "__main__":
    section(__doc__)
    start_up()
    with TemporaryDirectory() as folder:
        for rows in (2_000, 100_000):
            on_a_file(Path(folder, "orders.csv"), rows)
    course()
