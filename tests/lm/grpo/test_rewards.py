import math

import jax
import numpy as np
import pytest

from quadriga.lm.grpo.deviation import Deviation
from quadriga.lm.grpo.groups import advantages, total_rewards
from quadriga.lm.grpo.prompts import Prompt
from quadriga.lm.grpo.rewards import Completion, Rewards, load_rewards
from quadriga.lm.grpo.samples import Scored, describe
from quadriga.train import Text
from quadriga.wire.errors import InputError

PROMPT = Prompt("sums.jsonl, line 7", "1+1=", {"answer": [2]})
COMPLETIONS = [Completion("2", [5, 0]), Completion("two", [9])]


def score(*functions, prompt=PROMPT):
    rewards = Rewards(load_rewards(functions), ["answer", "hint"])
    return rewards.score(prompt, COMPLETIONS, steps_taken=3)


def test_a_reward_gets_every_field_and_cannot_change_the_record():
    seen = []

    def reward(prompts, completions, **fields):
        fields["answer"][0].append(3)
        seen.append((prompts, completions, fields))
        return [0, 1]

    score(reward)
    fields = {"answer": [[2, 3], [2]], "hint": [None, None], "completion_ids": [[5, 0], [9]]}
    assert seen == [(["1+1=", "1+1="], ["2", "two"], fields)]
    assert PROMPT.fields == {"answer": [2]}

    chat = [{"role": "user", "content": "1+1="}]
    score(reward, prompt=PROMPT._replace(content=chat))
    answers = [[{"role": "assistant", "content": text}] for text in ("2", "two")]
    assert seen[1][:2] == ([chat, chat], answers)


def test_a_reward_may_name_only_what_it_needs_be_async_and_give_any_kind_of_number():
    async def judged(completions):
        return (text.isdigit() for text in completions)

    found = score(
        judged,
        lambda trainer_state: np.float16([trainer_state.global_step, 1]),
        lambda answer, scale=2: [None, np.int8(scale * answer[1][0])],
    )
    np.testing.assert_array_equal(found, [[1, 3, np.nan], [0, 1, 4]])


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda completions: list(map(int, completions)), r"(?s)raises ValueError.*'two'.*in <lam"),
        (lambda: [1, math.nan], "gives nan to the completion 'two'"),
        (lambda: np.array([-np.inf, 1]), "gives -inf to the completion '2'"),
        (lambda: [1, "1"], "gives '1' to the completion 'two'"),
        (lambda: np.ones((2, 1)), r"gives \[1.0\] to the completion '2'"),
        (lambda: [1], "returns 1 values for the 2 completions"),
        (lambda: 1.0, "returns 1.0 for the 2 completions"),
        (lambda: "01", "returns '01' for the 2 completions"),
        (lambda: None, "returns None for the 2 completions"),
    ],
)
def test_a_faulty_reward_is_named_with_its_prompt(reward, message):
    with pytest.raises(InputError, match=message) as raised:
        score(reward)
    assert "test_rewards.py:" in str(raised.value)
    assert "the prompt '1+1=' (sums.jsonl, line 7)" in str(raised.value)


def test_a_parameter_that_no_record_has_is_refused_at_once():
    with pytest.raises(InputError, match=r"parameter 'answers'.*Did you mean 'answer'"):
        Rewards(load_rewards(lambda answers, **others: []), ["answer"])


def test_a_file_of_rewards_runs_once_and_each_gets_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "graders.py").write_text("def exact(): ...\ndef brief(): ...")
    functions = load_rewards(["graders.py:exact", "graders.py:brief", "graders.py:exact"])
    assert list(functions) == ["exact", "brief", "exact_3"]
    assert functions["exact"].__globals__ is functions["brief"].__globals__
    with pytest.raises(InputError, match=r"no function 'exakt'\. Did you mean 'exact'"):
        load_rewards("graders.py:exakt")
    for given in ("graders.py", [], {"graders.py": "exact"}):
        with pytest.raises(InputError, match=r"args\.reward is .* as in rewards\.py:is_correct"):
            load_rewards(given)


def test_a_completion_without_any_reward_has_no_part_in_its_group():
    rewards = total_rewards(np.array([[1, np.nan], [np.nan, np.nan], [1, 1]]), (1.0, 2.0))
    np.testing.assert_array_equal(rewards, [1, np.nan, 3])
    np.testing.assert_allclose(advantages(rewards), np.array([-1, 0, 1]) / (2**0.5 + 1e-4))
    for flat in ([0.1, 0.1, 0.1], [np.nan, 5], [np.nan, np.nan]):
        assert not advantages(np.array(flat)).any()


@pytest.mark.parametrize(
    "rewards",
    [
        np.arange(48) % 7 + np.arange(48) // 8,
        1000.1 + 0.01 * (np.arange(48) % 2),
        np.full(48, 0.7),
    ],
)
def test_the_deviation_of_rewards_is_not_lost_to_their_size(rewards):
    rewards, is_counted = np.float32(rewards).reshape(6, 8), np.ones((6, 8), bool)
    is_counted[0], is_counted[1, :2] = False, False
    halves = map(jax.jit(Deviation), np.split(rewards, 2), np.split(is_counted, 2))
    wanted = np.float64(rewards[is_counted]).std(ddof=1)
    assert Deviation.merge(*halves).compute() == pytest.approx(wanted, rel=1e-5, abs=1e-12)


def test_a_field_that_the_samples_would_hide_is_pointed_out(caplog):
    Rewards({}, ["completion", "answer"])
    assert not caplog.text
    Rewards({}, ["completions"])
    assert "a field 'completions'" in caplog.text


def test_samples_show_each_reward_and_fit_in_a_text_however_long_they_are():
    completions = [Completion("<b>" + "語\n" * 50_000 + "the answer", [])] * 16
    group = Scored(PROMPT, completions, np.tile([0.5, np.nan], (16, 1)), np.full(16, 0.5))
    text = Text(describe([group, group], ["exact", "brief"])).text
    opening = (
        "Prompt (sums.jsonl, line 7)\n    1+1=\nCompletion 1: reward 0.5 (exact 0.5, brief None)"
    )
    assert text.startswith(f"{opening}\n    <b>語") and text.endswith("the answer")
