import itertools
import math

import pytest

from quadriga.client.diff.history import compare_histories
from quadriga.wire.step_blocks import StepRecord, from_rows


def usual(step):
    values = {"loss": 2.0, "learning_rate": 1e-7, "grad_norm": 5.0, "data_wait_seconds": 0.1}
    values |= {"grad_norm/a": 3.0, "grad_norm/time": 4.0, "grad_norm/dead": 1e-9}
    return values | ({"param_norm/a": 1.0, "param_norm/time": 1.0} if step % 10 == 0 else {})


def history(changes=None, steps=range(1, 41), block_steps=7):
    """`changes` has the values that hold from a step on, if that step measures them at all."""

    def values(step):
        own = usual(step)
        for first, changed in (changes or {}).items():
            is_sparse = {name: name.startswith("param") and step % 10 for name in changed}
            own |= {n: v for n, v in changed.items() if step >= first and not is_sparse[n]}
        return own

    steps = iter(steps)
    while some := list(itertools.islice(steps, block_steps)):
        yield from from_rows(StepRecord(step, 0.0, values(step)) for step in some)


def compared(changes, others=None, **options):
    return compare_histories(history(others, block_steps=16), history(changes, **options), 1e-3)


def test_timings_the_noise_scale_and_a_metric_of_one_job_are_no_difference():
    ours = {1: {"data_wait_seconds": 9, "grad_noise_scale": 1, "eval/tokens_per_second": 1, "x": 1}}
    found = compared(ours, {1: {"grad_noise_scale": 2, "eval/tokens_per_second": 2}})
    assert (found.first_inexact, found.compared_steps, len(found.layers)) == (None, 40, 3)


def test_rounding_is_told_from_a_real_difference():
    rounding = {"loss": 2.0000002, "grad_norm/dead": 3e-9}
    found = compared({3: rounding, 25: {"grad_norm/a": 3.03, "grad_norm/time": 5.0}})
    assert (found.first_inexact.step, found.first_inexact.stage) == (3, "forward")
    assert found.largest_before == pytest.approx(1e-7)
    parting = found.first_beyond
    assert (parting.step, parting.stage, parting.previous_step) == (25, "backward", 24)
    assert [(r.layer, r.a, r.b) for r in parting.readings] == [("time", 4, 5), ("a", 3, 3.03)]
    assert parting.readings[0].difference == pytest.approx(0.2)


def test_a_loss_near_zero_may_round_to_either_side_but_a_small_rate_counts():
    assert not compared({1: {"loss": 1e-8}}, {1: {"loss": -1e-8}}).first_beyond
    assert compared({5: {"learning_rate": 2e-7}}).first_beyond.stage == "update"


def test_the_search_for_a_layer_goes_on_and_knows_when_its_norm_was_last_taken():
    found = compared({12: {"learning_rate": 1.0, "param_norm/a": 2.0}})
    in_layer = found.first_in_layer
    assert (found.first_beyond.step, in_layer.step, in_layer.previous_step) == (12, 20, 10)


def test_two_nans_are_alike_and_one_is_not():
    both = {4: {"loss": math.nan, "grad_norm": math.inf}}
    assert not compared(both, both).first_inexact
    parting = compared(both, {4: {"grad_norm": math.inf}}).first_beyond
    assert (parting.step, [(r.name, r.difference) for r in parting.readings]) == (
        4,
        [("loss", math.inf)],
    )


def test_a_step_that_only_one_job_skipped_is_a_difference():
    (reading,) = compared({9: {"skipped": 1}}).first_beyond.readings
    assert (reading.name, reading.a, reading.b) == ("skipped", 0, 1)


def test_steps_are_matched_by_number_across_gaps_and_lengths():
    found = compared({33: {"loss": 3}}, steps=[*range(5, 12), *range(30, 60)])
    assert (found.first_beyond.step, found.compared_steps) == (33, 18)


def test_endless_histories_are_read_only_until_they_part():
    changed = history({50: {"grad_norm/a": 9}}, steps=itertools.count(1))
    found = compare_histories(history(steps=itertools.count(1)), changed, 1e-3)
    assert (found.first_beyond.step, found.compared_steps) == (50, 56)
