import pytest
from interval_coverage import cases, coverage

CASES = cases()
# One case for each way of computing a standard error; `make bench` runs them all.
CHOSEN = [
    *(name for name in CASES if name.endswith("ate, linear")),
    "matching, att, linear",
    "matching, clustered",
    "aipw, clustered",
    "aipw, ate, curved",
    "regression, two doses",
    "frontdoor, two mediators",
]


@pytest.mark.parametrize("name", CHOSEN)
def test_intervals_cover(name):
    assert 0.92 <= coverage(CASES[name], studies=400) <= 0.98
