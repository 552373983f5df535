"""Builds the Task behind `task: grpo`."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from flax import nnx

from quadriga.corpus.tokenizers.base import Tokenizer
from quadriga.corpus.tokens.turns import TurnEncoder
from quadriga.lm.data import Paths, read_args
from quadriga.lm.grpo import prompts
from quadriga.lm.grpo.groups import Groups
from quadriga.lm.grpo.loss import PolicyLoss
from quadriga.lm.grpo.reference import WithReference, copies
from quadriga.lm.grpo.rewards import RewardFunction, Rewards, load_rewards
from quadriga.lm.grpo.rollout import Sampler
from quadriga.lm.setup import ModelArgs, Setup, set_up, takes_model_args
from quadriga.train import Task
from quadriga.wire.errors import InputError
from quadriga.wire.jobs.schema import Bounds

HELD_OUT_PROMPTS = 64
_HAS_REFERENCE = "has_reference"


@dataclass(frozen=True)
class GrpoArgs:
    data: tuple[str, ...]
    generations: Annotated[int, Bounds(at_least=2)] = 8
    max_new_tokens: Annotated[int, Bounds(at_least=1)] = 256
    temperature: Annotated[float, Bounds(above=0)] = 1.0
    top_k: Annotated[int, Bounds(at_least=0)] = 0
    top_p: Annotated[float, Bounds(above=0)] = 1.0
    beta: Annotated[float, Bounds(at_least=0)] = 0.0
    stop: tuple[str, ...] = ()
    reward_weights: tuple[float, ...] = ()
    prompt_field: str = prompts.DEFAULT_FIELD
    eval_data: tuple[str, ...] = ()
    eval_prompts: Annotated[int, Bounds(at_least=0)] | None = None

    def __post_init__(self) -> None:
        if self.top_p > 1:
            raise InputError(f"args.top_p is {self.top_p}. It must be at most 1.")


@takes_model_args
def build(
    data: Paths,
    reward: str | RewardFunction | Sequence[str | RewardFunction],
    model: ModelArgs,
    *,
    generations: int | None = None,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    beta: float | None = None,
    stop: str | Sequence[str] | None = None,
    reward_weights: Sequence[float] | None = None,
    prompt_field: str | None = None,
    eval_data: Paths | None = None,
    eval_prompts: int | None = None,
) -> Task:
    """Builds the task of raising `reward` on the prompts in `data`. `GrpoArgs` has the defaults."""
    args = read_args(GrpoArgs, locals())
    functions = load_rewards(reward)
    weights = args.reward_weights or (1.0,) * len(functions)
    if len(weights) != len(functions):
        raise InputError(
            f"args.reward_weights has {len(weights)} numbers, and args.reward {len(functions)} "
            "functions. Give one weight for each."
        )
    own = prompts.read_prompts(args.data, args.prompt_field)
    other = prompts.read_prompts(args.eval_data, args.prompt_field) if args.eval_data else []
    rewards = Rewards(functions, dict.fromkeys(name for p in own + other for name in p.fields))
    setup = set_up(model, itertools.chain(args.stop, *(prompt.texts for prompt in own + other)))
    setup = setup.stopping_at(_stop_tokens(setup.tokenizer, args.stop))
    train, held_out = _split(args, setup, own, other, has_context=model.context is not None)

    longest = max(len(item.tokens) for item in train + held_out)
    groups = Groups(args.generations, longest, args.max_new_tokens, weights)
    stops = tuple(setup.generation.stop_tokens)
    sampler = Sampler(
        setup.tokenizer, rewards, groups, args.temperature, args.top_k, args.top_p, stops
    )
    return setup.task(
        loss=PolicyLoss(
            args.temperature, args.beta, longest + args.max_new_tokens, rewards.names, stops
        ),
        train_data=sampler.data(train, train=True),
        eval_data=sampler.data(held_out, train=False) if held_out else None,
        eval_at_start=bool(held_out),
        lengths=groups.lengths if groups.is_ragged else None,
        data_fingerprint=prompts.fingerprint(train),
        preview=functools.partial(sampler.preview, train[0]),
        metadata={_HAS_REFERENCE: bool(args.beta)},
        resumed_as=functools.partial(_check_beta, args.beta),
        **(_keeping_reference(setup) if args.beta else {}),
    )


def _stop_tokens(tokenizer: Tokenizer, texts: Sequence[str]) -> list[int]:
    stops = list(TurnEncoder(tokenizer).stop_tokens)
    for text in texts:
        # Some tokenizers put a space before any text, so a token's own spelling comes first.
        spelled = tokenizer.vocabulary.get(text)
        ids = [spelled] if spelled is not None else tokenizer.encode(text).tolist()
        if len(ids) != 1:
            raise InputError(f"args.stop has {text!r}, which is {len(ids)} tokens and must be one.")
        stops += ids
    return stops


def _split(
    args: GrpoArgs,
    setup: Setup,
    own: Sequence[prompts.Prompt],
    other: Sequence[prompts.Prompt],
    *,
    has_context: bool,
) -> tuple[list[prompts.Encoded], list[prompts.Encoded]]:
    """Gives the prompts to train on, and those to evaluate."""
    config, encoder = setup.config, TurnEncoder(setup.tokenizer)
    context = config.max_cached_positions
    context = min(context, config.context) if has_context else context
    train, evaluated = (
        prompts.fitting(
            prompts.encode(part, encoder, config.vocabulary_size), context, args.max_new_tokens
        )
        for part in (own, other)
    )
    if evaluated:
        return train, evaluated[: args.eval_prompts]
    most = HELD_OUT_PROMPTS if args.eval_prompts is None else args.eval_prompts
    return prompts.hold_out(train, most)


def _check_beta(beta: float, metadata: Mapping[str, Any]) -> None:
    """Not in `check_metadata`, which `init_from` passes too, and that makes its own reference."""
    if metadata.get(_HAS_REFERENCE, bool(beta)) != bool(beta):
        was, fix = ("0", "Set it to 0") if beta else ("above 0", "Keep it above 0")
        raise InputError(
            f"The checkpoint was trained with args.beta {was}, and this job has {beta:g}. Only a "
            f"job with a KL penalty keeps a reference model. {fix}, or start a new job whose "
            "init_from names that checkpoint."
        )


def _keeping_reference(setup: Setup) -> dict[str, Any]:
    config = setup.config
    return {"init": lambda rng: WithReference(config, nnx.Rngs(rng)), "copies": copies(config)}
