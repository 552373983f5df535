"""Opens a trained model from a job's checkpoint, a `transformers` folder or the Hub."""

import dataclasses
import re
from pathlib import Path

import jax
import jax.numpy as jnp

from quadriga.corpus.tokenizers.base import Tokenizer
from quadriga.corpus.tokenizers.choice import load_tokenizer, tokenizer_from_metadata
from quadriga.lm.hf import settings
from quadriga.lm.hf.base import Base, identify
from quadriga.lm.hf.generation import Generation, pretrained_generation, recorded_generation
from quadriga.lm.hf.pretrained import pretrained_config, pretrained_weights
from quadriga.lm.lazy_arrays import unstack_layers
from quadriga.lm.model.config import TransformerConfig
from quadriga.lm.model.lora import is_adapter
from quadriga.lm.model.transformer import Transformer, abstract_model, leaf_shapes
from quadriga.train.checkpoints.loading import find_checkpoint, open_weights, without_copies
from quadriga.train.checkpoints.reading import read_whole
from quadriga.train.core.arrays import Sliceable, Weights
from quadriga.train.core.narrow_weights import is_narrowed
from quadriga.train.core.tree_paths import named_leaves
from quadriga.wire.errors import InputError, listed
from quadriga.wire.jobs import schema
from quadriga.wire.jobs.spec import JOB_ID

_DROPOUT_STATE = "dropout/rngs/"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclasses.dataclass(frozen=True)
class StoredModel:
    config: TransformerConfig
    tokenizer: Tokenizer
    weights: Weights
    """They are read on demand, and their layers are not stacked."""
    generation: Generation
    is_averaged: bool = False
    trained_on: str | None = None
    """The fingerprint of its job's training data."""
    base: Base | None = None
    """The model that its adapters were trained on. Only `with_base` adds that one's weights."""

    def with_base(self, location: str | None = None) -> "StoredModel":
        """Takes the base from `location`, by default from where the job did."""
        if self.base is None:
            if location:
                raise InputError("--base is only for the checkpoint of a job with args.lora.")
            return self
        try:
            found = identify(location or self.base.name)
        except InputError as error:
            raise InputError(
                f"The checkpoint holds only adapters. Name their base model with --base. {error}"
            ) from None
        found.check_is(self.base, "--base")
        frozen = pretrained_weights(found.name, self.config)
        return dataclasses.replace(self, weights={**frozen, **self.weights})

    def check_prompt(self, ids: list[int]) -> None:
        """A tokenizer may have more tokens than the model."""
        if (highest := max(ids)) >= self.config.vocabulary_size:
            raise InputError(
                f"The prompt has the token {self.tokenizer.decode([highest])!r}, whose id "
                f"{highest} is outside the model's vocabulary of {self.config.vocabulary_size}. "
                "Leave it out."
            )

    def load(self) -> Transformer:
        """Reads the whole model onto the first device, in float32. LoRA's base keeps its type."""

        def read(array: Sliceable) -> jax.Array:
            stays = self.base and is_narrowed(array.dtype, jnp.float32)
            return jnp.asarray(read_whole(array), array.dtype if stays else jnp.float32)

        shapes = abstract_model(self.config)
        leaves = [read(self.weights[name]) for name in named_leaves(shapes, "")]
        model: Transformer = jax.tree.unflatten(jax.tree.structure(shapes), leaves)
        return model


def open_model(location: str, ema: bool | None = None, base: str | None = None) -> StoredModel:
    """Takes the averaged weights by default if the job kept any, as its own evaluations do."""
    return open_without_base(location, ema).with_base(base)


def open_without_base(location: str, ema: bool | None) -> StoredModel:
    if _is_from_transformers(location):
        if ema:
            raise InputError(f"{location} has no averaged weights. Only a job's checkpoint can.")
        config, tokenizer = pretrained_config(location, {}), load_tokenizer(location)
        weights = pretrained_weights(location, config)
        return StoredModel(config, tokenizer, weights, pretrained_generation(location))
    folder, manifest = find_checkpoint(location)
    if "lm" not in manifest.metadata:
        raise InputError(f"{folder.url} is from the task {manifest.job['task']}, not from lm.")
    config = schema.read(TransformerConfig, manifest.metadata["lm"])
    ema = manifest.job["ema"] is not None if ema is None else ema
    saved = without_copies(open_weights(folder.url, ema), manifest)
    weights = checked_weights(saved, config, folder.url)
    tokenizer = tokenizer_from_metadata(manifest.metadata)
    return StoredModel(
        dataclasses.replace(config, scan=False),
        tokenizer,
        unstack_layers(weights) if config.scan else weights,
        recorded_generation(manifest.metadata, config, tokenizer),
        ema,
        manifest.data.get("fingerprint"),
        Base(**manifest.metadata["base"]) if config.lora else None,
    )


def checked_weights(stored: Weights, config: TransformerConfig, origin: str) -> Weights:
    """Refuses the weights of a task that changed the model, as by adding a layer."""
    shapes = {n: s for n, s in leaf_shapes(config).items() if is_adapter(n) or not config.lora}
    weights = {name: x for name, x in stored.items() if not name.startswith(_DROPOUT_STATE)}
    misshapen = [name for name, x in weights.items() if shapes.get(name, x.shape) != x.shape]
    faults = {
        "has extra leaves": weights.keys() - shapes.keys(),
        "lacks the leaves": shapes.keys() - weights.keys(),
        "has another shape for": misshapen,
    }
    if found := [f"{fault} {listed(sorted(names))}" for fault, names in faults.items() if names]:
        raise InputError(
            f"{origin} is not the model that `task: lm` builds: it {', and '.join(found)}. Only "
            "its own task can run it. Read its weights with load_params."
        )
    return weights


def _is_from_transformers(location: str) -> bool:
    path = Path(location).expanduser()
    if path.exists():
        return (path / settings.FILE).exists()
    is_mistyped_path = "/" in location and path.parent.exists()
    is_mistake = is_mistyped_path or JOB_ID.fullmatch(location)
    return bool(_HUB_NAME.fullmatch(location)) and not is_mistake
