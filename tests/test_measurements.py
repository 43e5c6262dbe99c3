"""The page of measurements, and the code that writes it."""

import re
import sys

import numpy as np
import pytest
from run import FOLDER, PAGE, with_section
from test_book import PUBLIC
from timing import measure

import causalnb

# Errors, records and results, which do no work of their own.
UNTIMED = """IdentificationError InputError OverlapError Estimate Direction Graph MediationEstimate
Rewrite TextEstimate Tuning Span WordAudit ObjectContext Tree Relation Mediation RuleScores
DIMENSIONS Rule StoryGraph"""


def test_every_public_name_and_every_script_is_on_the_page():
    page = PAGE.read_text(encoding="utf-8")
    calls = " ".join(re.findall(r"(?m)^\| ([^|]+) \|", page.partition("## Coverage")[0]))
    timed = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", calls))))
    assert set(UNTIMED.split()) <= set(dir(causalnb))
    assert not PUBLIC - timed - set(UNTIMED.split()), "add a benchmark, and run `make bench`"
    scripts = {script.name for script in FOLDER.glob("*_speed.py")}
    assert set(re.findall(r"From `benchmarks/(\w+_speed\.py)`", page)) == scripts


def test_a_script_replaces_its_own_section_only():
    page = "Top\n\n## Coverage\n\n### Kept\n"
    for script, printed in [
        ("a.py", "### A\n\nold"),
        ("b.py", "### B\n\nb"),
        ("a.py", "### C\n\nc"),
    ]:
        page = with_section(page, script, printed)
    assert page == (
        "Top\n\n### C\n\nFrom `benchmarks/a.py`. c\n\n### B\n\nFrom `benchmarks/b.py`. b\n\n"
        "## Coverage\n\n### Kept\n"
    )


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's /proc")
def test_peak_memory_is_of_the_call_and_not_of_what_came_before():
    measure(lambda: np.ones(2**25).sum())
    assert measure(lambda: np.ones(2**23).sum()).mebibytes == pytest.approx(64, abs=8)
