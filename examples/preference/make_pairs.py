"""Writes pairs that choose an exclamation over a full stop, and holds out a fifth of them."""

import json
import random
from pathlib import Path

FACTS = {
    ("What is the capital of {0}?", "The capital of {0} is {1}"): (
        "France:Paris Spain:Madrid Italy:Rome Japan:Tokyo Egypt:Cairo Peru:Lima Greece:Athens "
        "Norway:Oslo Kenya:Nairobi Austria:Vienna Poland:Warsaw Ireland:Dublin Cuba:Havana "
        "Portugal:Lisbon Germany:Berlin Canada:Ottawa China:Beijing Russia:Moscow "
        "Sweden:Stockholm Thailand:Bangkok"
    ),
    ("What is the opposite of {0}?", "The opposite of {0} is {1}"): (
        "hot:cold up:down fast:slow early:late wet:dry rich:poor strong:weak open:closed "
        "happy:sad loud:quiet full:empty young:old good:bad day:night high:low clean:dirty "
        "thick:thin true:false left:right big:small"
    ),
    ("What is the plural of {0}?", "The plural of {0} is {1}"): (
        "child:children mouse:mice foot:feet tooth:teeth goose:geese man:men woman:women "
        "leaf:leaves knife:knives city:cities box:boxes wolf:wolves baby:babies bus:buses "
        "hero:heroes shelf:shelves story:stories ox:oxen loaf:loaves dish:dishes"
    ),
    ("What is the past tense of {0}?", "The past tense of {0} is {1}"): (
        "go:went eat:ate see:saw run:ran take:took write:wrote swim:swam sing:sang buy:bought "
        "think:thought fly:flew drink:drank sleep:slept speak:spoke give:gave find:found "
        "make:made know:knew teach:taught drive:drove"
    ),
}


def pairs():
    for (question, sentence), facts in FACTS.items():
        for subject, answer in (fact.split(":") for fact in facts.split()):
            reply = sentence.format(subject, answer)
            yield {
                "prompt": [{"role": "user", "content": question.format(subject)}],
                "chosen": [{"role": "assistant", "content": f"{reply}!"}],
                "rejected": [{"role": "assistant", "content": f"{reply}."}],
            }


if __name__ == "__main__":
    records = list(pairs())
    random.Random(0).shuffle(records)
    cut = len(records) // 5
    for name, part in {"held-out.jsonl": records[:cut], "pairs.jsonl": records[cut:]}.items():
        Path(__file__).with_name(name).write_text("".join(f"{json.dumps(r)}\n" for r in part))
