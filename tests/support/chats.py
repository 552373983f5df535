"""Chat templates in the shape of well-known models', with chats and a tokenizer to go with them.

« and » enclose what is to be learned. `tagged` turns them into generation tags, from which
`transformers` makes its mask, and `untagged` drops them.
"""

import functools
import json

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from quadriga.corpus.tokenizers.hugging_face import HfTokenizer

SMOLLM2 = r"""
{%- if messages[0].role != 'system' %}{{ '<|im_start|>system\nBe kind.<|im_end|>\n' }}{% endif %}
{%- for turn in messages %}
  {{- '<|im_start|>' + turn.role + '\n' }}
  {%- if turn.role == 'assistant' %}«{{ turn.content + '<|im_end|>' }}»
  {%- else %}{{ turn.content + '<|im_end|>' }}{% endif %}
  {{- '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""

LLAMA3 = r"""
{%- macro header(role) %}{{ '<|start_header_id|>' ~ role ~ '<|end_header_id|>\n\n' }}{% endmacro %}
{%- set has_system = messages[0].role == 'system' %}
{{- bos_token ~ header('system') ~ 'Day: ' ~ (day or strftime_now('%Y-%m-%d')) ~ '\n' }}
{%- for tool in tools or [] %}{{ tool | tojson(indent=4) }}{% endfor %}
{{- (messages[0].content | trim if has_system else '') ~ '<|eot_id|>' }}
{%- for turn in (messages[1:] if has_system else messages) %}
  {%- if 'tool_calls' in turn %}
    {%- set call = turn.tool_calls[0].function %}
    {{- header('assistant') }}«
    {{- {'name': call.name, 'parameters': call.arguments} | tojson ~ '<|eom_id|>' }}»
  {%- elif turn.role == 'tool' %}{{ header('ipython') ~ turn.content | tojson ~ '<|eot_id|>' }}
  {%- elif turn.role == 'user' %}{{ header('user') ~ turn.content | trim ~ '<|eot_id|>' }}
  {%- else %}{{ header('assistant') }}«{{ turn.content | trim ~ '<|eot_id|>' }}»
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ header('assistant') }}{% endif %}"""

QWEN3 = r"""
{%- set state = namespace(asked=0) %}
{%- for turn in messages if true %}
  {%- if turn.role == 'user' %}{% set state.asked = loop.index %}{% endif %}
{%- endfor %}
{%- if tools %}{{ '<|im_start|>system\nTools: ' ~ tools | tojson ~ '<|im_end|>\n' }}{% endif %}
{%- for turn in messages %}
  {%- set said = turn.content if turn.content is string else '' %}
  {%- if turn.role != 'assistant' %}
    {%- set said = '<tool_response>' ~ said ~ '</tool_response>' if turn.role == 'tool' else said %}
    {{- '<|im_start|>' ~ turn.role | replace('tool', 'user') ~ '\n' ~ said ~ '<|im_end|>\n' }}
    {%- continue %}
  {%- endif %}
  {%- set inline, _, answer = said.rpartition('</think>') %}
  {%- set thought = turn.reasoning_content or inline.replace('<think>', '') %}
  {{- '<|im_start|>assistant\n' }}«
  {%- if loop.index > state.asked and (loop.last or thought) %}
    {{- '<think>\n' ~ thought.strip() ~ '\n</think>\n\n' }}
  {%- endif %}
  {{- answer.lstrip('\n') }}
  {%- for call in turn.tool_calls or [] %}
    {{- '<tool_call>\n' ~ call.function | tojson ~ '\n</tool_call>' }}
  {%- endfor %}
  {{- '<|im_end|>' }}»{{ '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\n' ~ ('<think>\n\n</think>\n\n' if enable_thinking is false else '') }}
{%- endif %}"""

GEMMA3 = r"""
{%- macro words(content) %}
  {%- if content is string %}{{ content | trim }}
  {%- else %}{{ content | map(attribute='text') | map('trim') | join }}{% endif %}
{%- endmacro %}
{%- set skipped = 1 if messages[0].role == 'system' else 0 %}
{{- bos_token }}
{%- for turn in messages[skipped:] %}
  {%- if turn.role != loop.cycle('user', 'assistant') %}
    {{- raise_exception('The user and the model take turns.') }}
  {%- elif turn.role == 'user' %}
    {%- set lead = words(messages[0].content) ~ '\n\n' if skipped and loop.first else '' %}
    {{- '<start_of_turn>user\n' ~ lead ~ words(turn.content) ~ '<end_of_turn>\n' }}
  {%- else %}
    {{- '<start_of_turn>model\n' }}«{{ words(turn.content) ~ '<end_of_turn>' }}»{{ '\n' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}"""

SHAPES = {"smollm2": SMOLLM2, "llama3": LLAMA3, "qwen3": QWEN3, "gemma3": GEMMA3}
_SPECIAL = [
    *("<s>", "</s>", "<|im_start|>", "<|im_end|>", "<start_of_turn>", "<end_of_turn>"),
    *("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>"),
]


def tagged(template):
    return template.replace("«", "{% generation %}").replace("»", "{% endgeneration %}")


def untagged(template):
    return template.replace("«", "").replace("»", "")


def chat(*texts, system=None):
    """The user and the assistant take turns."""
    turns = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def calling(name, **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Größe <b> & 'c'"}}]
TOOL_CHAT = [
    *chat("Is it warm?", system="Use tools."),
    calling("weather", town="Köln", days=2),
    {"role": "tool", "content": "21 degrees"},
    {"role": "assistant", "content": "It is warm."},
    *chat("And the tide?"),
    calling("tide", port="Hull"),
]


@functools.cache
def library_tokenizer():
    """It merges line breaks, and puts <s> before a plain text."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    pieces = pre_tokenizers.Split(tokenizers.Regex(r"\n+| ?\w+|[^\w\s]+| "), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pieces, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=_SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(["user\n\nassistant\nsystem model It is warm the Yes"], trainer)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    return tokenizer


def chat_tokenizer(template=None):
    files = {
        "tokenizer.json": library_tokenizer().to_str(),
        "tokenizer_config.json": json.dumps({"bos_token": "<s>", "eos_token": "</s>"}),
    }
    files |= {"chat_template.jinja": untagged(template)} if template else {}
    return HfTokenizer("tiny", files, "transformers")


def bracketed(parts):
    return "".join(f"«{text}»" if is_learned else text for text, is_learned in parts)
