"""The post-training benchmarks' settings, and their chats, pairs and prompts, cut from a text."""

import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

Message = dict[str, str]

LORA_CONTEXT, LORA_ROWS, RANK, ALPHA = 512, 2, 16, 32
"""The packed rows of a step hold about as many chats as TRL's batch."""
GENERATIONS, NEW_TOKENS = 8, 64
_QUESTION_WORDS, _ANSWER_WORDS = (5, 20), (4, 32)
_REQUESTS = ("Go on from here: ", "Put this in plain words: ", "Who speaks here, and why? ")


class Turns:
    """Draws the turns of conversations. Their lengths vary, as real ones do."""

    def __init__(self, text: Path) -> None:
        self._words, self._draws = text.read_text().split(" "), random.Random(0)

    def chat(self) -> dict[str, Any]:
        exchanges = range(self._draws.choice((1, 1, 2)))
        return {"messages": [turn for _ in exchanges for turn in (self._user(), self._assistant())]}

    def pair(self) -> dict[str, Any]:
        return self.prompt() | {"chosen": [self._assistant()], "rejected": [self._assistant()]}

    def prompt(self) -> dict[str, Any]:
        return {"prompt": [self._user()]}

    def _user(self) -> Message:
        request = self._draws.choice(_REQUESTS)
        return {"role": "user", "content": request + self._passage(_QUESTION_WORDS)}

    def _assistant(self) -> Message:
        return {"role": "assistant", "content": self._passage(_ANSWER_WORDS)}

    def _passage(self, words: tuple[int, int]) -> str:
        start = self._draws.randrange(len(self._words) - words[1])
        return " ".join(self._words[start : start + self._draws.randint(*words)])


class Workload(NamedTuple):
    record: Callable[[Turns], dict[str, Any]]
    records_per_step: int
    steps: int
    learning_rate: float

    @property
    def records(self) -> int:
        return self.records_per_step * self.steps

    def write(self, text: Path, records: Path, held_out: Path) -> None:
        turns = Turns(text)
        for path, count in ((records, self.records), (held_out, 1)):
            path.write_text("".join(f"{json.dumps(self.record(turns))}\n" for _ in range(count)))


WORKLOADS = {
    "lora": Workload(Turns.chat, 8, 5, 2e-4),
    "dpo": Workload(Turns.pair, 4, 5, 1e-6),
    "grpo": Workload(Turns.prompt, 1, 5, 1e-6),
}
"""Each step is TRL's default batch of eight sequences."""
