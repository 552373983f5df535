"""The trainer: a Task, its step, its loop and its checkpoints. It knows no gRPC and no model."""

from quadriga.train.checkpoints.load_model import load_model
from quadriga.train.checkpoints.loading import load_params
from quadriga.train.core.collect import Collect
from quadriga.train.core.errors import TaskError, TrainingError
from quadriga.train.core.media import Image, Text
from quadriga.train.core.metrics import Max, Mean, Metric, Min, Perplexity, Sum
from quadriga.train.core.mixture import Mixture
from quadriga.train.core.norms import layer_norms, tree_norm
from quadriga.train.core.precision import compute_dtype
from quadriga.train.core.precomputed import Precomputed
from quadriga.train.core.rollout import Rollout
from quadriga.train.core.task import Task
from quadriga.train.run.fit import fit
from quadriga.train.run.fit_result import FitResult

__all__ = [
    "Collect",
    "FitResult",
    "Image",
    "Max",
    "Mean",
    "Metric",
    "Min",
    "Mixture",
    "Perplexity",
    "Precomputed",
    "Rollout",
    "Sum",
    "Task",
    "TaskError",
    "Text",
    "TrainingError",
    "compute_dtype",
    "fit",
    "layer_norms",
    "load_model",
    "load_params",
    "tree_norm",
]
