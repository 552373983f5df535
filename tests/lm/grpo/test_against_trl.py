"""TRL is handed the completions that a job sampled, and takes the same steps."""

import numpy as np
import pytest

from quadriga.lm.grpo import build, groups
from quadriga.lm.tools.export import export
from tests.support import grpo_job
from tests.support.hugging_face import libraries, their_model
from tests.support.training.small_tasks import SGD, train

pytestmark = pytest.mark.slow

STEPS, PROMPTS, GENERATIONS = 3, 4, grpo_job.ARGS["generations"]
METRICS = ["reward", "reward_std", "rewards/even/mean", "rewards/even/std"]
METRICS += ["completions/mean_length", "completions/clipped_ratio"]


def sometimes_spelled(completion_ids, **fields):
    scores = zip(grpo_job.spelled(**fields), completion_ids, strict=True)
    return [None if ids[0] % 6 == 0 else score for score, ids in scores]


def their_steps(folder, records, sampled, rewards, output, **args):
    torch, _ = libraries()
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    sizes = {"num_generations": GENERATIONS, "per_device_train_batch_size": PROMPTS * GENERATIONS}
    config = trl.GRPOConfig(
        output, use_cpu=True, bf16=False, report_to=[], max_completion_length=6, **sizes, **args
    )
    model, data = their_model(folder).train(), datasets.Dataset.from_list(records)
    trainer = trl.GRPOTrainer(model, rewards, config, data)
    trainer.current_gradient_accumulation_steps = 1
    optimizer, history = torch.optim.SGD(model.parameters(), SGD["learning_rate"]), []
    for step in np.reshape(sampled, (STEPS, -1)):
        ids = [completion["ids"] for completion in step]
        trainer._generate_single_turn = lambda *_, ids=ids: (ids, None, None)
        inputs = trainer._generate_and_score_completions([records[c["number"]] for c in step])
        optimizer.zero_grad()
        loss = trainer.compute_loss(model, inputs)
        loss.backward()
        norm = sum(p.grad.double().square().sum() for p in model.parameters()).sqrt()
        optimizer.step()
        metrics = {name: values[-1] for name, values in trainer._metrics["train"].items()}
        history.append(metrics | {"loss": loss.item(), "grad_norm": norm.item()})
    return history, model


@pytest.mark.parametrize(
    ("as_messages", "args"),
    [(False, {}), (True, {"beta": 0.5, "temperature": 0.7, "reward_weights": [0.5, 2.0]})],
)
def test_the_losses_metrics_and_updates_are_trls(as_messages, args, tmp_path, monkeypatch):
    folder, records = (
        grpo_job.save_model(tmp_path / "model"),
        grpo_job.records(as_messages=as_messages),
    )
    if as_messages:  # Rows are then padded to one of several lengths.
        monkeypatch.setattr(groups, "_FEWEST_SLOTS", 24)
    sampled = []

    def even(completion_ids, number):
        sampled.extend({"ids": i, "number": n} for i, n in zip(completion_ids, number, strict=True))
        return grpo_job.even(completion_ids)

    data = grpo_job.save_records(tmp_path / "prompts.jsonl", records)
    task = build(data, [sometimes_spelled, even], pretrained=folder, **grpo_job.ARGS | args)
    sizes = {"steps": STEPS, "batch_size": PROMPTS, "microbatch_size": 2}
    result = train(task, checkpoints=tmp_path / "job", **sizes)
    assert bool(task.lengths) == as_messages
    assert len({len(completion["ids"]) for completion in sampled}) > 3
    assert {completion["ids"][0] % 6 for completion in sampled} >= {0, 3}  # Two Nones, and one.

    rewards = [sometimes_spelled, grpo_job.even]
    history, model = their_steps(folder, records, sampled, rewards, str(tmp_path / "trl"), **args)
    names = ["loss", "grad_norm", *METRICS, *(["kl"] if args else [])]
    for ours, theirs in zip(result.history, history, strict=True):
        expected = pytest.approx({name: theirs[name] for name in names}, rel=1e-3, abs=1e-7)
        assert {name: ours[name] for name in names} == expected
    export(result.checkpoint, str(tmp_path / "export"))
    first, exported = (their_model(str(f)).state_dict() for f in (folder, tmp_path / "export"))
    for name, trained in model.state_dict().items():
        assert (exported[name] - trained).norm() < 1e-3 * (trained - first[name]).norm(), name
