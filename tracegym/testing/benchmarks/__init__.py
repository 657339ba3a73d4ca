"""The checks of a benchmark."""

from tracegym.testing.benchmarks import listing, scoring
from tracegym.testing.benchmarks.trial import Trial

prepare = Trial
CHECKS = [
    listing.tasks_are_well_formed,
    listing.tasks_repeat_from_their_seed,
    listing.tasks_repeat_in_another_process,
    listing.splits_are_disjoint,
    scoring.the_expert_solves,
    scoring.a_right_answer_passes,
    scoring.episodes_start_afresh,
    scoring.doing_nothing_scores_zero,
    scoring.claiming_success_scores_zero,
    scoring.several_answers_in_one_fail,
    scoring.the_answer_is_not_in_the_prompt,
]
