"""DPO jobs: against TRL, on any devices, and on the way out."""

import dataclasses

import jax
import numpy as np
import pytest

from quadriga.lm.dpo import build
from quadriga.lm.model import cross_entropy
from quadriga.lm.tools.export import export
from quadriga.lm.tools.sample import sample
from quadriga.train.data.shuffle import shuffled_indices
from tests.support.hugging_face import libraries, our_logits, their_logits, their_model
from tests.support.preferences import as_chat, implicit, text_pairs
from tests.support.training.small_tasks import column, train

ADAMW = {"name": "adamw", "learning_rate": 1e-2, "b1": 0.9, "b2": 0.95}
CHATS = [as_chat(pair) for pair in text_pairs()]


def at_one_length(task):
    """Spares the compiles of the other lengths."""
    return dataclasses.replace(task, lengths=task.lengths[-1:])


def test_packed_pairs_get_the_log_probabilities_of_their_texts_by_themselves(write):
    records = [pair | {"prompt": f"Say {pair['prompt']}"} for pair in text_pairs(3)]
    task = build(write(records), tokenizer="byte", architecture="gpt2", layers=1, width=8)
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(task.init, jax.random.key(0))
    model = jax.tree.map(lambda leaf: np.float32(rng.normal(0, 0.5, leaf.shape)), shapes)
    batch = task.train_data.data.__getitems__(np.arange(3))
    assert batch["common"][0] == len("Say ")
    slots = np.pad(batch["slots"], [(0, 0), (0, 5), (0, 0)])
    mask = np.tile(np.arange(slots.shape[1]) < batch["slots"].shape[1], (3, 1))
    _, aux = jax.jit(task.loss)(model, **batch | {"slots": slots, "slots_mask": mask})

    texts = [(r["prompt"], r["prompt"] + r[side]) for r in records for side in list(r)[1:]]
    tokens = np.array([list(text.encode().ljust(64)) for _, text in texts])
    log_probs = np.asarray(jax.nn.log_softmax(our_logits(model, tokens)))
    expected = [
        sum(log_probs[row, i - 1, tokens[row, i]] for i in range(len(prompt), len(text)))
        for row, (prompt, text) in enumerate(texts)
    ]
    np.testing.assert_allclose(aux["reference"].values.ravel(), expected, rtol=1e-5)


def trl_history(model, base, records, loss, folder):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    _, transformers = libraries()
    config = trl.DPOConfig(
        folder,
        beta=0.3,
        loss_type=loss,
        max_steps=5,
        per_device_train_batch_size=4,
        train_sampling_strategy="sequential",
        learning_rate=ADAMW["learning_rate"],
        lr_scheduler_type="constant",
        adam_beta2=ADAMW["b2"],
        max_grad_norm=1e9,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        bf16=False,
    )
    visited = [records[index] for index in shuffled_indices(len(records), 0, 0, 20)]
    trainer = trl.DPOTrainer(
        model,
        args=config,
        train_dataset=datasets.Dataset.from_list(visited),
        processing_class=transformers.AutoTokenizer.from_pretrained(base),
    )
    trainer.train()
    return trainer.state.log_history[:5]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("records", "loss", "has_adapter"),
    [
        (text_pairs(10), "sigmoid", False),
        (CHATS[:10], "ipo", False),
        (CHATS[:10], "sigmoid", True),
        ([implicit(pair) for pair in text_pairs(10)], "ipo", True),
    ],
    ids=["texts", "chats-ipo", "chats-lora", "implicit-ipo-lora"],
)
def test_five_steps_over_two_epochs_match_trl(write, base, tmp_path, records, loss, has_adapter):
    model, args = their_model(base), {"beta": 0.3, "loss": loss, "eval_pairs": 0}
    if has_adapter:  # It is not zero, so the reference is not the base.
        peft = pytest.importorskip("peft")
        lora = peft.LoraConfig(
            "CAUSAL_LM", r=2, target_modules="all-linear", init_lora_weights=False
        )
        model = peft.get_peft_model(model, lora)
        model.save_pretrained(tmp_path / "adapter")
        args["adapter"] = tmp_path / "adapter"
    task = at_one_length(build(write(records), pretrained=base, **args))
    result = train(task, steps=5, batch_size=4, optimizer=ADAMW)

    theirs = trl_history(model, base, records, loss, str(tmp_path / "trl"))
    names = ["loss", "grad_norm", "logps/chosen", "logps/rejected", "rewards/accuracies"]
    for name in [*names, "rewards/chosen", "rewards/rejected", "rewards/margins"]:
        expected = {line["step"]: line[name] for line in theirs}
        assert column(result, name) == pytest.approx(expected, rel=1e-3, abs=1e-5), name


@pytest.mark.slow
def test_a_sharded_job_matches_a_plain_one_and_is_exported_and_sampled(
    write, base, tmp_path, monkeypatch
):
    # Even this output layer then takes the branches of a large one.
    monkeypatch.setitem(cross_entropy._WORTH_A_BRANCH, "cpu", 1)
    monkeypatch.setitem(cross_entropy._MOST_LENGTHS, "cpu", 2)
    task = at_one_length(build(write(CHATS), pretrained=base))
    keys = {"steps": 3, "batch_size": 4, "microbatch_size": 2}
    plain = train(task, **keys)
    parallelism = {"strategy": "fsdp", "tensor": 2}
    sharded = train(task, devices=4, parallelism=parallelism, checkpoints=tmp_path / "job", **keys)
    assert column(plain, "loss")[1] == pytest.approx(np.log(2), rel=1e-5)
    for name in ("loss", "grad_norm", "eval/loss", "eval/rewards/chosen"):
        assert column(sharded, name) == pytest.approx(column(plain, name), rel=1e-3)

    export(sharded.checkpoint, str(tmp_path / "out"))
    tokens = np.arange(12).reshape(2, 6)
    exported = their_logits(their_model(tmp_path / "out"), tokens)
    np.testing.assert_allclose(exported, our_logits(plain.model, tokens), atol=1e-4)
    assert sample(sharded.checkpoint, "a play", 3, 1.0, 0, 0).startswith("a play")
