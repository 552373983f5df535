"""A GRPO job from its prompts to its history."""

import csv
import json
import re
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from quadriga.lm import generate
from quadriga.lm.grpo import build, prompts, rollout
from quadriga.lm.model.lora import is_adapter
from quadriga.train.checkpoints.continuity.metadata import task_to_resume
from quadriga.train.core.tree_paths import named_leaves
from quadriga.train.tools.check import check
from quadriga.wire.errors import InputError
from quadriga.wire.jobs.spec import parse_spec
from tests.support import grpo_job
from tests.support.training.small_tasks import column, job, train

TINY = {"tokenizer": "byte", "architecture": "llama", "context": 16}
TINY |= {"layers": 1, "heads": 1, "width": 8}
SUMS = [{"prompt": f"{number}+1=", "number": number} for number in range(40)]


@pytest.fixture
def task_on(tmp_path):
    def task_on(records, reward=grpo_job.spelled, **args):
        data = grpo_job.save_records(tmp_path / "prompts.jsonl", records)
        return build(data, reward, **TINY | {"generations": 2, "max_new_tokens": 4} | args)

    return task_on


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grpo")
    data = grpo_job.save_records(folder / "prompts.jsonl", grpo_job.records())
    given = grpo_job.ARGS | {"pretrained": grpo_job.save_model(folder / "model"), "beta": 0.5}
    given |= {"eval_data": data, "eval_prompts": 4}
    return lambda **args: build(data, [grpo_job.spelled, grpo_job.even], **given | args)


@pytest.mark.parametrize(
    ("records", "args", "message"),
    [
        ([{"question": "1+1="}], {}, r"line 1: the fields are 'question'.*args\.prompt_field"),
        ([*SUMS[:1], {"prompt": 7}], {}, "line 2: prompt is 7. Make it a text, or a list"),
        ([*SUMS[:1], {"prompt": ""}], {}, "line 2: the prompt is empty"),
        ([], {}, "has no records"),
        (SUMS, {"max_new_tokens": 13}, "line 1: this prompt of 4 tokens .* neither does any other"),
        (SUMS, {"generations": 1}, "args.generations is 1. It must be at least 2"),
        (SUMS, {"temperature": 0}, "args.temperature is 0.* must be above 0"),
        (SUMS, {"top_p": 90}, "args.top_p is 90.* at most 1"),
        (SUMS, {"stop": "END"}, "'END', which is 3 tokens"),
        (SUMS, {"reward_weights": [1, 2]}, "one weight for each"),
    ],
)
def test_a_mistake_is_named(task_on, records, args, message):
    with pytest.raises(InputError, match=message):
        task_on(records, **args)


def test_prompts_that_leave_too_little_room_are_counted(task_on, caplog):
    assert task_on(SUMS, max_new_tokens=12, eval_prompts=0).train_data.size == 10
    assert "line 11: this prompt of 5 tokens" in caplog.text and "30 of 40" in caplog.text


def test_messages_in_a_csv_cell_are_a_chat_and_take_the_system_field(tmp_path):
    chat = [{"role": "user", "content": "1+1="}]

    def read(cell):
        with (tmp_path / "prompts.csv").open("w", newline="") as file:
            csv.writer(file).writerows([["prompt", "system"], [cell, "Be brief."]])
        return prompts.read_prompts([file.name], "prompt")[0].content

    assert read(json.dumps(chat)) == [{"role": "system", "content": "Be brief."}, *chat]
    assert read("[1, 2] + [3] =") == "[1, 2] + [3] ="
    with pytest.raises(InputError, match=r"line 2: prompt is .* Make it a JSON list"):
        read(repr(chat))


def test_a_spreadsheets_spaces_and_unnamed_columns_do_not_reach_the_rewards(tmp_path):
    (path := tmp_path / "prompts.csv").write_text("Prompt ,answer ,\n1+1=,2,\n")
    assert prompts.read_prompts([str(path)], "prompt")[0][1:] == ("1+1=", {"answer": "2"})


def test_an_empty_prompt_is_refused_even_if_the_tokenizer_adds_a_first_token(pretrained, tmp_path):
    data = grpo_job.save_records(tmp_path / "blank.jsonl", [{"prompt": "", "number": 1}])
    with pytest.raises(InputError, match="line 1: the prompt is empty"):
        pretrained(eval_data=data)


def test_a_reward_may_ask_for_the_prompt_by_its_own_fields_name(task_on):
    def reward(question, prompts):
        return [len(own + text) for own, text in zip(question, prompts, strict=True)]

    task = task_on([{"question": "1+1="}], reward, prompt_field="question")
    assert task.preview()[-1][0] == "\nreward 8"


def test_prompts_that_may_end_with_their_answer_are_pointed_out(tmp_path, caplog):
    chat = [{"role": "user", "content": "1+1="}, {"role": "assistant", "content": "2"}]
    records = [{"messages": turns} for turns in (chat[:1], chat, chat + chat[:1])]
    prompts.read_prompts([grpo_job.save_records(tmp_path / "chats.jsonl", records)], "messages")
    assert "line 2: this prompt ends with a turn of the assistant" in caplog.text
    assert "1 of 3" in caplog.text


def test_no_copy_of_a_held_out_prompt_is_trained_on():
    twice = [prompts.Encoded(None, np.array([number % 50])) for number in range(100)]
    kept, held_out = ([int(p.tokens[0]) for p in part] for part in prompts.hold_out(twice, 64))
    assert len(held_out) == 5 and sorted(kept + held_out * 2) == sorted([*range(50)] * 2)
    assert len(prompts.hold_out(twice, 3)[1]) == 3


def test_the_datas_fingerprint_covers_the_fields_that_rewards_read(task_on):
    edited = [record | {"number": 0} for record in SUMS]
    assert len({task_on(records).data_fingerprint for records in (SUMS, SUMS, edited)}) == 2


def test_check_shows_a_prompt_and_tries_the_rewards(task_on):
    spec = parse_spec({"task": "grpo"} | job())
    report = check(task_on(SUMS, eval_prompts=0), spec)
    assert "0+1=" in str(report["preview"]) and "reward 36" in str(report["preview"])
    assert {"reward", "reward_std", "completions/mean_length"} <= set(report["metrics"])
    assert not report["warnings"]
    with pytest.raises(InputError, match=r"raises ZeroDivisionError for the prompt '0\+1='"):
        task_on(SUMS, lambda: 1 / 0, eval_prompts=0).preview()


@pytest.mark.parametrize(("was", "now"), [(0.1, 0), (0, 0.1)])
def test_a_fork_to_or_from_no_penalty_is_refused_by_its_name(task_on, was, now):
    parent, fork = task_on(SUMS, beta=was), task_on(SUMS, beta=now)
    saved = SimpleNamespace(metadata=parent.metadata)
    with pytest.raises(InputError, match=rf"args\.beta (above )?0, and this job has {now}\."):
        task_to_resume(fork, saved)
    fork.check_metadata(parent.metadata)  # As for init_from.
    task_to_resume(task_on(SUMS, beta=2 * was), saved)


@pytest.mark.slow
def test_a_step_without_any_reward_is_pointed_out_and_reports_none(task_on, caplog):
    def reward(completions, trainer_state):
        return [None if trainer_state.global_step else 1.0] * len(completions)

    result = train(task_on(SUMS, reward, eval_prompts=1), steps=4)
    for name in ("reward", "rewards/reward/mean"):
        np.testing.assert_array_equal([*column(result, name).values()], [1, *[np.nan] * 3])
    assert np.isnan([result.metrics["reward_std"], result.metrics["eval/reward"]]).all()
    warned = re.findall(r"(.t step \d), every reward is None", caplog.text)
    assert (warned, result.skipped_steps) == (["At step 2", "At step 3", "at step 4"], 0)


@pytest.mark.slow
def test_an_epoch_takes_each_prompt_once_with_the_weights_of_its_step(task_on, monkeypatch):
    weights, numbers = [], []

    def spying(model, *args, **options):
        weights.append(np.array(model.final_norm.scale[...]))
        return generate(model, *args, **options)

    def reward(completion_ids, number):
        numbers.append(number[0])
        return [ids[0] for ids in completion_ids]

    monkeypatch.setattr(rollout, "generate", spying)
    result = train(task_on(SUMS, reward, eval_prompts=0), steps=None, epochs=1)
    assert sorted(numbers) == list(range(40)) != numbers
    moves = np.diff([*weights, result.model.final_norm.scale[...]], axis=0)
    assert len(moves) == 5 and moves.any(axis=1).all()
    assert list(result.media["completions"]) == [1, 2, 3, 4, 5]
    assert f"{numbers[8]}+1=\nCompletion 1: reward " in result.media["completions"][2].text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lora", "parallelism"), [(None, {"strategy": "fsdp"}), ({"rank": 2}, {"tensor": 2})]
)
def test_sharding_changes_nothing(pretrained, lora, parallelism):
    def run(devices, **parallelism):
        keys = {"steps": 3, "batch_size": 4, "devices": devices, "parallelism": parallelism}
        return train(pretrained(lora=lora), **keys)

    plain = run(1)
    assert column(plain, "kl")[1] == 0 < column(plain, "kl")[3]
    assert plain.metrics["eval/initial/kl"] == 0 < plain.metrics["eval/kl"]
    assert plain.media.keys() == {"completions", "eval/completions", "eval/initial/completions"}
    kept = [name for name in named_leaves(plain.model, "") if name.startswith("reference/")]
    assert all(is_adapter(name.replace("-", "/")) for name in kept) == bool(lora)
    sharded = run(2, **parallelism)
    for name in ("loss", "grad_norm", "kl", "reward", "eval/reward", "eval/initial/reward"):
        assert column(sharded, name) == pytest.approx(column(plain, name), rel=1e-4, abs=1e-7)
    for ours, theirs in zip(*map(jax.tree.leaves, (sharded.model, plain.model)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
