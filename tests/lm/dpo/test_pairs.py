"""From records to packed microbatches."""

import csv
import json

import numpy as np
import pytest

from quadriga.lm.dpo import build
from quadriga.lm.dpo.pairs import row_lengths, text_length
from quadriga.wire.errors import InputError
from tests.support.preferences import as_chat, implicit, text_pairs

PAIR = {"prompt": "a play", "chosen": " for two", "rejected": " at one"}
CHAT = as_chat(PAIR)


def test_a_pair_holds_its_prompt_once_and_only_the_answers_have_targets(write):
    task = build(write([{"prompt": "abc", "chosen": "de", "rejected": "f"}]), tokenizer="byte")
    batch = task.train_data.data.__getitems__(np.array([0]))
    tokens, targets = batch["slots"][0].T
    assert batch["lengths"].tolist() == [[2, 2, 1]]
    assert bytes(tokens.tolist()) == b"abcdc"
    assert targets.tolist() == [-1, -1, *b"def"]


def test_the_forms_of_one_pair_give_the_same_tokens(write, base):
    def fingerprint(record, **args):
        return build(write([record]), pretrained=base, **args).data_fingerprint

    assert fingerprint(PAIR) == fingerprint(implicit(PAIR)) != fingerprint(CHAT)
    forms = [
        implicit(CHAT),
        implicit(CHAT) | {"prompt": PAIR["prompt"]},
        implicit(CHAT) | {"prompt": CHAT["prompt"]},
        CHAT | {"prompt": PAIR["prompt"]},
        {"Prompt": CHAT["prompt"], "Chosen": "for two", "Rejected": "at one"},
    ]
    assert set(map(fingerprint, forms)) == {fingerprint(CHAT)}
    renamed = dict(zip("abc", PAIR.values(), strict=True))
    fields = {"prompt_field": "a", "chosen_field": "b", "rejected_field": "c"}
    assert fingerprint(renamed, **fields) == fingerprint(PAIR)


def test_a_prompt_that_both_texts_repeat_is_there_once(write):
    def preview(record):
        return "".join(text for text, _ in build(write([record]), tokenizer="byte").preview())

    pair = PAIR | {"prompt": "Human: a play\n\nAssistant:"}
    assert preview(implicit(pair) | {"prompt": pair["prompt"]}) == preview(pair)
    assert "112" in preview({"prompt": "1", "chosen": "12", "rejected": "13"})


def test_a_system_turn_counts_wherever_the_record_has_it(write, base):
    def fingerprint(record):
        return build(write([record]), pretrained=base).data_fingerprint

    whole = CHAT | {"prompt": [{"role": "system", "content": "one"}, *CHAT["prompt"]]}
    forms = [
        CHAT | {"system": "one"},
        CHAT | {"system": "one", "prompt": PAIR["prompt"]},
        implicit(CHAT) | {"system": "one"},
        implicit(whole) | {"prompt": CHAT["prompt"]},
    ]
    assert set(map(fingerprint, forms)) == {fingerprint(whole)} != {fingerprint(CHAT)}


def test_messages_in_a_csv_file_are_never_taken_for_texts(write, base, tmp_path):
    def from_csv(record, written):
        with (tmp_path / "pairs.csv").open("w", newline="") as file:
            csv.writer(file).writerows([record, map(written, record.values())])
        return build(tmp_path / "pairs.csv", pretrained=base).data_fingerprint

    expected = build(write([CHAT]), pretrained=base).data_fingerprint
    assert from_csv(CHAT, json.dumps) == from_csv(implicit(CHAT), json.dumps) == expected
    with pytest.raises(InputError, match=r"line 2: chosen is .* Make it a JSON list"):
        from_csv(CHAT, repr)


def test_a_stored_reference_serves_only_a_model_that_computes_the_same(write):
    def fingerprint(**args):
        return build(write([PAIR]), tokenizer="byte", **args).train_data.fingerprint

    assert fingerprint(dropout=0.1, remat=True) == fingerprint() != fingerprint(rope_theta=100.0)


def test_the_preview_marks_both_answers(write, base):
    parts = build(write([CHAT]), pretrained=base).preview()
    assert [text for text, counts in parts if counts] == ["for two<|end|>\n", "at one<|end|>\n"]


def test_pairs_that_teach_nothing_or_lose_their_end_are_counted(write, caplog):
    records = [
        {"prompt": "abc", "chosen": "de", "rejected": "f"},
        {"prompt": "abc", "chosen": "defghijk", "rejected": "f"},
        {"prompt": "abc", "chosen": "de", "rejected": "de"},
        {"prompt": "abc", "chosen": "de", "rejected": None},
        {"prompt": "abcdef", "chosen": "de", "rejected": "f"},
        {"prompt": "abc", "chosen": "defg", "rejected": "defh"},
    ]
    pairs = build(write(records), tokenizer="byte", context=6).train_data.data
    assert pairs.lengths.tolist() == [[2, 2, 1], [2, 3, 1]]
    assert (
        "left out 4 pairs: 1 whose answers are the same, 1 with a blank answer, 2 whose answers "
        "do not differ within args.context."
    ) in caplog.text
    assert "1 pairs lose the end of an answer" in caplog.text
    with pytest.raises(InputError, match="no pair to learn from, only 1 whose answers are the"):
        build(write(records[2:3]), tokenizer="byte")


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "a", "chosen": "b"}, "with no 'rejected'. .* args.rejected_field"),
        ({"task": "a", "chosen": " b", "rejected": " c"}, "do not begin with the same prompt"),
        ({"Question": "2+2", "chosen": "is 4", "rejected": "is 5"}, "prompt_field to question"),
        ({"chosen": CHAT["chosen"], "rejected": CHAT["rejected"]}, "do not begin with the same"),
        (PAIR | {"chosen": 1}, "chosen is 1. Make it a text"),
        (PAIR | {"chosen": CHAT["chosen"]}, "Give both the same form"),
        (CHAT, "chat.template"),
    ],
)
def test_a_bad_record_is_named(write, record, message):
    with pytest.raises(InputError, match=f"pairs.jsonl, line 2: .*{message}"):
        build(write([PAIR, record]), tokenizer="byte")


def test_held_out_pairs_share_no_prompt_with_the_others(write):
    records = [PAIR | {"prompt": f"{n % 20:02}", "chosen": f"{n}"} for n in range(60)]
    task = build(write(records), tokenizer="byte")

    def prompts(data):
        return {bytes(data.data.slots[start : start + 2, 0].tolist()) for start in data.data.starts}

    assert (len(task.train_data.data), len(task.eval_data.data)) == (54, 6)
    assert prompts(task.train_data).isdisjoint(prompts(task.eval_data))
    assert build(write(records), tokenizer="byte", eval_pairs=0).eval_data is None
    other = build(write(records), tokenizer="byte", eval_data=write([PAIR], "other.jsonl"))
    assert (len(other.train_data.data), len(other.eval_data.data)) == (60, 1)


def test_a_microbatch_needs_about_the_mean_length_and_room_for_its_longest_text(write):
    long = PAIR | {"prompt": "a" * 300}
    pairs = build(write([long, *text_pairs()]), tokenizer="byte", context=512, eval_pairs=0)
    pairs = pairs.train_data.data
    usual = pairs.__getitems__(np.arange(1, 9))
    assert usual["slots"].shape[1] == np.ceil(usual["lengths"].sum() / 8)
    length = pairs.__getitems__(np.arange(8))["slots"].shape[1]
    assert length < 300 < pairs.longest_text == text_length(8, length, pairs.longest_text)


def test_little_data_has_few_lengths():
    sizes = np.random.default_rng(0).integers(100, 220, 100)
    assert row_lengths(sizes, 260) == [208, 264]
    assert row_lengths(np.tile(sizes, 100), 1000) == [168, 184, 208, 408, 816, 1000]
