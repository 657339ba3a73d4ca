import pytest
from scipy.stats import binomtest

from tracegym.core.statistics import paired_p_value, wilson


@pytest.mark.parametrize(("solved", "tasks"), [(0, 1), (1, 1), (0, 100), (3, 7), (60, 100), (154, 154)])
def test_the_interval_is_scipys_wilson(solved, tasks):
    assert wilson(solved, tasks) == pytest.approx(
        tuple(binomtest(solved, tasks).proportion_ci(method="wilson"))
    )


@pytest.mark.parametrize(("gained", "lost"), [(1, 0), (5, 5), (3, 20), (30, 2), (700, 650)])
def test_the_paired_p_value_is_scipys_binomial_test(gained, lost):
    assert paired_p_value(gained, lost) == pytest.approx(binomtest(gained, gained + lost).pvalue)


def test_no_data_claims_nothing():
    assert (wilson(0, 0), paired_p_value(0, 0)) == ((0, 1), 1)
