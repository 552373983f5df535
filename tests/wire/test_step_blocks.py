import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quadriga.v1 import job_pb2
from quadriga.wire.metric_names import MAX_NAMES
from quadriga.wire.step_blocks import (
    MAX_CELLS,
    StepBlock,
    StepRecord,
    from_rows,
    joined_messages,
    merged,
    records_of,
)

VALUES = st.dictionaries(
    st.sampled_from(["loss", "größe", "eval/loss"]), st.floats() | st.floats(width=32)
)


def spelled(records):
    """Tells 0.0 from -0.0, and takes NaN for equal to itself."""
    return [(r.step, r.time, {name: repr(v) for name, v in r.values.items()}) for r in records]


def sent(block):
    data = block.to_message().SerializeToString()
    return StepBlock.from_message(job_pb2.StepBlock.FromString(data))


@settings(max_examples=50, deadline=None)
@given(st.dictionaries(st.integers(1, 12), VALUES), st.integers(0, 13))
def test_every_step_keeps_exactly_its_values_wherever_its_block_is_cut(by_step, cut):
    records = [StepRecord(step, 1e9 + step / 3, by_step[step]) for step in sorted(by_step)]
    blocks = from_rows(records)
    assert len(blocks) == sum(step - 1 not in by_step for step in by_step)

    before = [sent(part) for block in blocks if (part := block.up_to(cut))]
    after = [sent(part) for block in blocks if (part := block.after(cut))]
    assert spelled(records_of(before)) == spelled(r for r in records if r.step <= cut)
    assert spelled(records_of(after)) == spelled(r for r in records if r.step > cut)
    assert spelled(records_of(merged(before + after))) == spelled(records)


@settings(max_examples=50, deadline=None)
@given(st.dictionaries(st.integers(1, 12), VALUES | st.sampled_from([{"a": 1.0}, {"a": 0.1}])))
def test_joining_messages_changes_no_step(by_step):
    records = [StepRecord(step, 1e9 + step / 3, by_step[step]) for step in sorted(by_step)]
    joined = joined_messages(StepBlock.of(record).to_message() for record in records)
    assert spelled(records_of(map(StepBlock.from_message, joined))) == spelled(records)


def test_messages_are_joined_up_to_the_most_that_one_may_hold():
    values = dict.fromkeys(map(str, range(MAX_CELLS // 256)), 1.0)
    messages = [StepBlock.of(StepRecord(step, 0.0, values)).to_message() for step in range(1, 259)]
    assert [len(StepBlock.from_message(each)) for each in joined_messages(messages)] == [256, 2]


def test_a_metric_is_read_only_from_the_steps_that_have_it():
    rows = [{"loss": 3, "norm": math.inf}, {"loss": 2, "norm": 5}, {"loss": 1}]
    (block,) = from_rows(StepRecord(step, 0.0, row) for step, row in enumerate(rows, 7))

    assert [column.tolist() for column in block.column("norm")] == [[7, 8], [math.inf, 5]]
    assert [column.tolist() for column in block.column("other")] == [[], []]
    assert block.latest() == {"loss": 1, "norm": 5}
    assert block.after(8).latest() == block.record(9).values == {"loss": 1}
    assert block.only(["norm"]).latest() == {"norm": 5}
    assert len(block.to_message().floats) == 4 * 5


def test_long_and_wide_histories_are_cut_to_the_limits_of_a_message():
    values = np.arange(3.0 * MAX_CELLS).reshape(-1, 2)
    long = StepBlock(1, values[:, 0], ("a", "b"), values, np.ones(values.shape, bool))
    pieces = [sent(piece) for piece in merged([long])]
    assert [piece.first_step for piece in pieces] == [1, MAX_CELLS // 2 + 1, MAX_CELLS + 1]
    assert np.array_equal(np.concatenate([piece.values for piece in pieces]), values)

    wide = [StepRecord(n, 0.0, {f"{n}/{i}": 1.0 for i in range(MAX_NAMES)}) for n in (1, 2)]
    assert [len(block.names) for block in from_rows(wide)] == [MAX_NAMES, MAX_NAMES]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"times": b""}, "times take 0 bytes"),
        ({"times": bytes(17)}, "times take 17 bytes"),
        ({"first_step": 0}, "first step is 0"),
        ({"first_step": 2**63 - 1}, "first step is 9"),
        ({"names": ["a", "a"]}, "a name twice"),
        ({"present": bytes(2)}, "marks 4 values with 2 bytes"),
        ({"present": b"\x07"}, "3 values take 16 bytes"),
        ({"floats": b""}, "4 values take 0 bytes"),
        ({"times": bytes(8 * MAX_CELLS)}, "65,536 steps of 2 metrics"),
    ],
)
def test_a_malformed_block_is_refused(change, complaint):
    whole = {"first_step": 1, "times": bytes(16), "names": ["a", "b"], "floats": bytes(16)}
    assert len(StepBlock.from_message(job_pb2.StepBlock(**whole))) == 2
    with pytest.raises(ValueError, match=complaint):
        StepBlock.from_message(job_pb2.StepBlock(**whole | change))
