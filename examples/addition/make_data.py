"""Writes the sums of two two-digit numbers, beside this file.

Half of the lessons have a wrong answer, so a model that imitates them gets at most half right.
"""

import json
import random
from pathlib import Path

HELD_OUT = 500

rng = random.Random(0)
sums = [{"prompt": f"{a}+{b}=", "answer": a + b} for a in range(10, 100) for b in range(10, 100)]
rng.shuffle(sums)
held_out, prompts = sums[:HELD_OUT], sums[HELD_OUT:]
lessons = [
    {"prompt": sum_["prompt"], "completion": f"{sum_['answer'] + rng.choice([0, 0, -10, 10])}\n"}
    for sum_ in prompts
]
for name, records in {"lessons": lessons, "prompts": prompts, "held_out": held_out}.items():
    text = "".join(f"{json.dumps(record)}\n" for record in records)
    Path(__file__).with_name(f"{name}.jsonl").write_text(text)
