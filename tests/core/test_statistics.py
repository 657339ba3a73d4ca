import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import xlogy
from scipy.stats import binomtest, norm

from tracegym.core.statistics import paired_interval, paired_p_value, tasks_needed, wilson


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


@pytest.mark.parametrize(("gained", "lost", "tasks"), [(12, 3, 50), (0, 4, 20), (1, 1, 300), (9, 0, 10)])
def test_each_end_of_the_paired_interval_is_where_a_numerical_score_test_rejects(gained, lost, tasks):
    def score(d):
        def unlikelihood(q):
            return -xlogy([gained, lost, tasks - gained - lost], [q + d, q, 1 - 2 * q - d]).sum()

        q = minimize_scalar(unlikelihood, bounds=(max(0, -d), (1 - d) / 2), options={"xatol": 1e-12}).x
        return (gained - lost - tasks * d) / np.sqrt(tasks * (2 * q + d - d * d))

    ends = [score(end) for end in paired_interval(gained, lost, tasks)]
    assert ends == pytest.approx(norm.ppf([0.975, 0.025]), abs=1e-4)


def test_the_paired_interval_has_width_when_no_task_changed_and_stays_in_range():
    assert paired_interval(0, 0, 40) == pytest.approx((-wilson(0, 40)[1], wilson(0, 40)[1]))
    assert (paired_interval(5, 0, 5)[1], paired_interval(0, 5, 5)[0]) == (1, -1)


@pytest.mark.parametrize("tasks", [20, 60, 300])
@pytest.mark.parametrize(("gain", "loss"), [(0.01, 0.01), (0, 0.05), (0.02, 0.07), (0.2, 0.2), (0.5, 0.1)])
def test_the_paired_interval_covers_the_true_difference(tasks, gain, loss):
    draws = np.random.default_rng(0).multinomial(tasks, [gain, loss, 1 - gain - loss], 20_000)
    tables, counts = np.unique(draws[:, :2], axis=0, return_counts=True)
    low, high = np.array([paired_interval(gained, lost, tasks) for gained, lost in tables.tolist()]).T
    assert np.average((low <= gain - loss) & (gain - loss <= high), weights=counts) >= 0.92
    # A wrong "yes" at a margin that is exactly the true loss.
    assert np.average(low > gain - loss, weights=counts) <= 0.05


@pytest.mark.parametrize(("gained", "lost", "tasks"), [(0, 0, 20), (3, 3, 60), (2, 4, 100), (5, 3, 30)])
def test_the_number_of_tasks_needed_is_the_first_that_clears_the_margin(gained, lost, tasks):
    needed = tasks_needed(gained, lost, tasks, 0.05)
    before, at = (paired_interval(gained * n / tasks, lost * n / tasks, n)[0] for n in (needed - 1, needed))
    assert before <= -0.05 < at
