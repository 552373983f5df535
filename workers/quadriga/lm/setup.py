"""What `lm`, `dpo` and `grpo` share: the model's args, and the parts of a Task that they decide."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

from flax import nnx

from quadriga.corpus.tokenizers.base import Characters, Tokenizer
from quadriga.corpus.tokenizers.chat_template import read_templates
from quadriga.corpus.tokenizers.choice import load_tokenizer
from quadriga.lm import continuity
from quadriga.lm.data import plain
from quadriga.lm.hf.adapter import (
    StoredAdapter,
    adapter_weights,
    base_of,
    open_adapter,
    with_adapter,
)
from quadriga.lm.hf.base import Base, identify
from quadriga.lm.hf.files import forget_hub_answers
from quadriga.lm.hf.generation import Generation, fine_tuned, from_scratch, with_stops
from quadriga.lm.hf.pretrained import pretrained_config, pretrained_dtype, pretrained_weights
from quadriga.lm.model.config import TransformerConfig
from quadriga.lm.model.lora import base_globs
from quadriga.lm.model.transformer import Transformer, leaf_shapes
from quadriga.train import Task
from quadriga.train.core.arrays import Weights
from quadriga.wire.errors import InputError
from quadriga.wire.jobs import schema


@dataclass(frozen=True)
class ModelArgs:
    """The args that choose the model. Sizes default to the pretrained model's, if there is one."""

    tokenizer: str | None = None
    architecture: str | None = None
    layers: int | None = None
    heads: int | None = None
    width: int | None = None
    context: int | None = None
    dropout: float = 0.0
    pretrained: str | os.PathLike[str] | None = None
    kv_heads: int | None = None
    head_size: int | None = None
    mlp_width: int | None = None
    rope_theta: float | None = None
    tie_embeddings: bool | None = None
    scan: bool = False
    remat: bool | None = None
    _: KW_ONLY
    sliding_window: int | None = None
    lora: Mapping[str, Any] | None = None
    adapter: str | os.PathLike[str] | None = None
    chat_template: str | os.PathLike[str] | None = None

    @property
    def settings(self) -> dict[str, Any]:
        """Those that are fields of `TransformerConfig`."""
        return {
            n: value for n, value in vars(self).items() if n in TransformerConfig.__annotations__
        }


def takes_model_args(build: Callable[..., Task]) -> Callable[..., Task]:
    """Puts the fields of `ModelArgs` in the place of the function's parameter `model`."""
    own, shared = inspect.signature(build), inspect.signature(ModelArgs).parameters
    groups = (shared.values() if p.name == "model" else [p] for p in own.parameters.values())
    parameters = sorted((p for group in groups for p in group), key=lambda p: p.kind)
    signature = own.replace(parameters=parameters)

    @functools.wraps(build)
    def build_from_args(*args: Any, **keywords: Any) -> Task:
        given = signature.bind(*args, **keywords).arguments
        model = ModelArgs(**{name: given.pop(name) for name in shared if name in given})
        return build(model=model, **given)

    build_from_args.__signature__ = signature  # type: ignore[attr-defined]
    return build_from_args


@dataclass(frozen=True)
class Pretrained:
    """The files that a model starts from."""

    name: str
    config: TransformerConfig
    adapter: StoredAdapter | None
    base: Base | None
    """What identifies the frozen weights under LoRA."""

    def weights(self) -> Weights:
        adapters = {} if self.adapter is None else adapter_weights(self.adapter, self.config)
        return {**pretrained_weights(self.name, self.config), **adapters}


@dataclass(frozen=True)
class Setup:
    """A model with its tokenizer. With a loss and data, it is a Task."""

    config: TransformerConfig
    tokenizer: Tokenizer
    generation: Generation
    pretrained: Pretrained | None = None

    def stopping_at(self, ids: int | Sequence[int] | None) -> Self:
        """Makes `sample` and the export stop at these tokens too, which end the training texts."""
        return dataclasses.replace(self, generation=with_stops(self.generation, ids))

    def task(self, metadata: Mapping[str, Any] | None = None, **fields: Any) -> Task:
        """Builds a Task from `fields` and from those that follow from the model."""
        config, pretrained = self.config, self.pretrained
        base = pretrained.base if pretrained else None
        shared: dict[str, Any] = {
            "init": lambda rng: Transformer(config, nnx.Rngs(rng)),
            "check_metadata": functools.partial(
                continuity.check_metadata, config, self.tokenizer, base
            ),
            "metadata": {
                "lm": dataclasses.asdict(config),
                "generation": self.generation.to_metadata(),
                **(metadata or {}),
                **self.tokenizer.to_metadata(),
                **({"base": dataclasses.asdict(base)} if base else {}),
            },
        }
        if pretrained:
            shared["weights"] = pretrained.weights
            shared["weights_dtype"] = pretrained_dtype(pretrained.name)
        if base:
            shared["freeze"] = base_globs(leaf_shapes(config))
            shared["weights_fingerprint"] = base.fingerprint
        return Task(**shared | fields)


@dataclass(frozen=True)
class Origin:
    """What the args say of the model before its data is opened, which may choose the tokenizer."""

    args: ModelArgs
    tokenizer: Tokenizer | str | None
    """The pretrained model's own, or else the name that the job gives."""
    pretrained: Pretrained | None = None
    has_own_tokenizer: bool = False
    """Whether the tokenizer was published with the model's generation settings."""
    chat_templates: Mapping[str, str] | None = None
    """Those of `args.chat_template`, which take the place of the tokenizer's."""

    @property
    def context(self) -> int:
        if self.pretrained:
            return self.pretrained.config.context
        return TransformerConfig.context if self.args.context is None else self.args.context

    @property
    def vocabulary_size(self) -> int | None:
        return self.pretrained.config.vocabulary_size if self.pretrained else None

    def setup(self, tokenizer: Tokenizer) -> Setup:
        """`tokenizer` is the one that made the data's tokens."""
        # Shards carry a tokenizer with the same ids, but perhaps without the chat template.
        if self.pretrained and isinstance(self.tokenizer, Tokenizer):
            tokenizer = self.tokenizer
        if self.chat_templates:
            tokenizer = tokenizer.with_templates(self.chat_templates)
        if not self.pretrained:
            settings = self.args.settings | {"vocabulary_size": tokenizer.vocabulary_size}
            config = schema.read(TransformerConfig, settings, "args.")
            return Setup(config, tokenizer, from_scratch(tokenizer))
        generation = fine_tuned(self.pretrained.name, tokenizer, self.has_own_tokenizer)
        return Setup(self.pretrained.config, tokenizer, generation, self.pretrained)


def open_origin(args: ModelArgs) -> Origin:
    forget_hub_answers()
    given = schema.read(_TemplateArg, {"chat_template": plain(args.chat_template)}, "args.")
    templates = read_templates(given.chat_template, "args.chat_template")
    adapter = None if args.adapter is None else open_adapter(str(args.adapter))
    if args.pretrained is not None:
        name = str(args.pretrained)
    elif adapter:
        name = base_of(adapter)
    elif args.lora is None:
        return Origin(args, args.tokenizer, chat_templates=templates)
    else:
        raise InputError(
            "args.lora needs args.pretrained, the model to adapt. To adapt a job's checkpoint, "
            "`quadriga export` it, and name that folder."
        )
    config = pretrained_config(name, args.settings)
    if adapter:
        config = with_adapter(adapter, config, args.lora or {})
    # An adapter may have been trained with another end-of-text or chat template than its base's.
    source = adapter.name if adapter and adapter.has_tokenizer else name
    tokenizer = args.tokenizer or load_tokenizer(source)
    pretrained = Pretrained(name, config, adapter, identify(name) if config.lora else None)
    return Origin(args, tokenizer, pretrained, not args.tokenizer and source == name, templates)


def set_up(args: ModelArgs, texts: Iterable[str] = ()) -> Setup:
    """Opens the model for data that is text. Only the tokenizer `char` reads `texts`."""
    origin = open_origin(args)
    if isinstance(origin.tokenizer, Tokenizer):
        return origin.setup(origin.tokenizer)
    name = schema.read(_TokenizerArg, {"tokenizer": plain(origin.tokenizer)}, "args.").tokenizer
    return origin.setup(load_tokenizer(name, texts))


@dataclass(frozen=True)
class _TemplateArg:
    chat_template: str | None = None


@dataclass(frozen=True)
class _TokenizerArg:
    tokenizer: str = Characters.name
