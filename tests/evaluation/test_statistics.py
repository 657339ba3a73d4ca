from fractions import Fraction
from itertools import combinations, product

import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import xlogy
from scipy.stats import binom, binomtest, norm, permutation_test

from tracegym.evaluation.statistics import (
    paired_counts,
    paired_interval,
    paired_p_value,
    pass_all_k,
    pass_at_k,
    share_interval,
    sign_flip_p_value,
    tasks_needed,
    wilson,
)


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


def shares(counts, attempts):
    return [Fraction(int(count), attempts) for count in counts]


def test_attempts_that_always_agree_claim_no_more_than_one_attempt():
    assert share_interval(shares([8] * 3 + [0] * 7, 8)) == wilson(3, 10)
    differences = shares([8] * 12 + [-8] * 3 + [0] * 35, 8)
    assert paired_counts(differences) == (12, 3, 50)
    assert sign_flip_p_value(differences) == paired_p_value(12, 3)


def test_independent_attempts_are_worth_nearly_as_much_as_tasks():
    counts = np.random.default_rng(0).binomial(4, 0.4, 2000)
    pooled = binomtest(int(counts.sum()), 8000).proportion_ci(method="wilson")
    assert share_interval(shares(counts, 4)) == pytest.approx(tuple(pooled), abs=5e-4)


@pytest.mark.parametrize(("solved", "k"), [(0, 3), (1, 1), (2, 3), (4, 3), (5, 2), (6, 6)])
def test_pass_rates_are_the_means_over_every_choice_of_k_attempts(solved, k):
    choices = list(combinations([True] * solved + [False] * (6 - solved), k))
    assert pass_at_k(solved, 6, k) == Fraction(sum(map(any, choices)), len(choices))
    assert pass_all_k(solved, 6, k) == Fraction(sum(map(all, choices)), len(choices))


@pytest.mark.parametrize("chance", [0.05, 0.5, 0.9])
def test_pass_rates_have_no_bias(chance):
    def expected(estimate):
        return sum(binom.pmf(solved, 8, chance) * float(estimate(solved, 8, 3)) for solved in range(9))

    assert (expected(pass_at_k), expected(pass_all_k)) == pytest.approx((1 - (1 - chance) ** 3, chance**3))


@pytest.mark.parametrize("seed", range(6))
def test_the_p_value_with_attempts_is_scipys_permutation_test(seed):
    random = np.random.default_rng(seed)
    a, b = shares(random.binomial(3, 0.3, 11), 3), shares(random.binomial(4, 0.6, 11), 4)
    differences = [new - old for old, new in zip(a, b, strict=True)]
    whole = np.array([int(12 * each) for each in differences])
    scipys = permutation_test((whole,), np.sum, permutation_type="samples", n_resamples=np.inf)
    assert sign_flip_p_value(differences) == pytest.approx(scipys.pvalue)


def test_the_p_value_for_very_many_tasks_is_close_to_the_exact_one(monkeypatch):
    differences = shares(np.random.default_rng(0).binomial(8, 0.52, 900) - 4, 4)
    exact = sign_flip_p_value(differences)
    monkeypatch.setattr("tracegym.evaluation.statistics._MOST_ADDITIONS", 0)
    assert 0.001 < exact < 0.5
    assert exact != sign_flip_p_value(differences) == pytest.approx(exact, rel=0.02)


@pytest.mark.parametrize("sizes", [[4] * 9, [1, 1, 1, 2, 2, 2, 3, 3, 4]])
def test_false_alarms_are_at_most_the_level_over_every_way_that_a_tie_can_fall(sizes):
    ways = product(*((size, -size) for size in sizes))
    found = np.array([sign_flip_p_value(shares(each, 4)) for each in ways])
    assert all(np.mean(found <= level) <= level for level in found)
    assert np.mean(found < 0.05) > 0.03


def test_wilsons_own_coverage_dips_on_ten_tasks_as_the_manual_says():
    def coverage(rate):
        return sum(binom.pmf(k, 10, rate) for k in range(11) if wilson(k, 10)[0] <= rate <= wilson(k, 10)[1])

    assert [coverage(0.1), coverage(0.688)] == pytest.approx([0.930, 0.920], abs=1e-3)


def simulate(tasks, attempts, rate, correlation, runs):
    """How often each interval covers the truth, and how often the test rejects a true tie.

    Each task has its own chance of a solve, from a beta distribution, which correlates its attempts.
    """
    random, size = np.random.default_rng(0), 1 / correlation - 1
    chances = random.beta(rate * size, (1 - rate) * size, (runs, tasks))
    better = chances + 0.2 * (1 - chances)
    never = np.prod([((1 - rate) * size + n) / (size + n) for n in range(attempts)])
    hits = []
    for first, again, second in zip(*random.binomial(attempts, [chances, chances, better]), strict=True):
        intervals = [
            (rate, share_interval(shares(first, attempts))),
            (1 - never, share_interval([pass_at_k(int(each), attempts, attempts) for each in first])),
            (0.2 * (1 - rate), paired_interval(*paired_counts(shares(second - first, attempts)))),
            (rate, wilson(first.sum(), tasks * attempts)),
        ]
        covered = [low <= truth <= high for truth, (low, high) in intervals]
        hits.append([*covered, sign_flip_p_value(shares(again - first, attempts)) < 0.05])
    return dict(zip(("rate", "pass", "difference", "pooled", "alarm"), np.mean(hits, axis=0), strict=True))


@pytest.mark.parametrize(("tasks", "attempts", "rate"), [(40, 1, 0.3), (15, 4, 0.1), (40, 8, 0.5)])
def test_intervals_cover_as_often_as_they_claim_with_correlated_attempts(tasks, attempts, rate):
    found = simulate(tasks, attempts, rate, correlation=0.5, runs=600)
    assert all(0.92 <= found[name] <= 0.99 for name in ("rate", "pass", "difference")), found
    assert found["alarm"] <= 0.06
    assert (found["pooled"] < 0.9) == (attempts > 1)  # taking each attempt for a task would not


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_coverage_over_the_manuals_grid():
    grid = product((10, 40, 150), (1, 4, 8), (0.1, 0.5), (0.1, 0.7))
    found = [simulate(*each, runs=1000) for each in grid]
    for name in found[0]:
        values = [each[name] for each in found]
        print(f"{name}: {min(values):.1%} to {max(values):.1%}, mean {np.mean(values):.1%}")
    # Each bound leaves a right method a chance of 1% to break it in any of the settings. The truth is at most
    # 5% for an exact test, and at least 92% for the intervals, which is Wilson's own low point on this grid.
    luck = 0.01 / len(found)
    assert max(each["alarm"] for each in found) <= binom.isf(luck, 1000, 0.05) / 1000
    for name in ("rate", "pass", "difference"):
        assert min(each[name] for each in found) >= binom.ppf(luck, 1000, 0.92) / 1000
        assert np.mean([each[name] for each in found]) >= 0.945
