"""Counts replies to new questions that have the style, by `transformers`: measure.py MODEL"""

import sys

from make_chats import CLOSING, OPENING
from transformers import AutoModelForCausalLM, AutoTokenizer

# The training chats have no question of these kinds.
QUESTIONS = [
    "Why is the sky blue?",
    "Where do penguins live?",
    "Is the sun a star?",
    "Suggest a name for my boat.",
    "When do leaves fall from the trees?",
    "Good morning, how are you?",
    "Give me one tip for sleeping well.",
    "Name the largest ocean.",
    "Can fish breathe under water?",
    "Translate 'thank you' into French.",
]

(location,) = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(location, dtype="float32")
tokenizer = AutoTokenizer.from_pretrained(location, padding_side="left")
chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
prompts = tokenizer.apply_chat_template(
    chats, add_generation_prompt=True, padding=True, return_tensors="pt"
)
new = model.generate(**prompts, max_new_tokens=64, do_sample=False)[:, prompts.input_ids.shape[1] :]
replies = [reply.strip() for reply in tokenizer.batch_decode(new, skip_special_tokens=True)]

for question, reply in zip(QUESTIONS, replies, strict=True):
    print(f"{question}\n  {reply!r}")
in_style = sum(reply.startswith(OPENING) and reply.endswith(CLOSING) for reply in replies)
print(f"{in_style} of {len(replies)} replies open with {OPENING!r} and close with {CLOSING!r}.")
