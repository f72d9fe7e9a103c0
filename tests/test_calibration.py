"""A quick run of benchmarks/calibration.py."""

import pytest

from benchmarks import calibration

pytestmark = pytest.mark.heavy

PROBLEMS = calibration.problems()
# The slow ones have tests of their own, in tests/adaptive.
HARD = [name for name, problem in PROBLEMS.items() if problem.hard and not problem.most_keys]
ANSWERABLE = ["Sobol, u^−0.4", "Sobol, u < 0.2999", "Sobol, exp(u)", "Sobol, exp(z)"]
QUICK = ["exp(z)", "z > 2.5", "x, N(0.5, 0.02) from N(0, 1)", "Sobol, cos(Σz/2) in 8-D"]


@pytest.mark.parametrize("name", ANSWERABLE)
def test_hard_problems_with_an_error_bar_get_it(name):
    """Flagging every run would avoid silent misses too."""
    found = calibration.outcome(PROBLEMS[name], PROBLEMS[name].sizes[0], keys=300)
    assert found.silent <= 0.1 and found.flagged <= 0.2


@pytest.mark.parametrize("name", [name for name in HARD if name not in ANSWERABLE])
def test_problems_with_no_error_bar_are_flagged(name):
    for n in PROBLEMS[name].sizes:
        found = calibration.outcome(PROBLEMS[name], n, keys=300)
        assert found.silent <= 0.1 and found.flagged >= 0.8


@pytest.mark.parametrize("name", QUICK)
def test_well_behaved_problems_are_covered_without_alarm(name):
    found = calibration.outcome(PROBLEMS[name], PROBLEMS[name].sizes[0], keys=2000)
    assert 0.93 <= found.covered <= 0.97 and found.flagged <= 0.01


def test_the_textbook_interval_fails_where_jaxmc_warns():
    assert calibration.textbook_coverage(PROBLEMS["x², t(3) from N(0, 1)"], 1000, keys=300) < 0.3
