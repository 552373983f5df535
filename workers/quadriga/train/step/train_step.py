"""The training step. A strategy says where its parts run, and never what they compute."""

import jax

from quadriga.train.core.precision import default_products
from quadriga.train.models.layout import Leaves
from quadriga.train.planning.hyperparameters import Hyperparameters
from quadriga.train.planning.objective import Batch
from quadriga.train.planning.optimizer import UpdateRule
from quadriga.train.planning.state import TrainState
from quadriga.train.step.accumulate import Accumulator
from quadriga.train.step.gradient import mean_gradient
from quadriga.train.step.step_metrics import StepResult, check_health, step_output
from quadriga.train.step.strategies import Strategy
from quadriga.train.step.update import apply_if


def train_step(
    strategy: Strategy,
    rule: UpdateRule,
    hyper: Hyperparameters,
    state: TrainState,
    batch: Batch,
    *,
    stores_updates: bool,
) -> StepResult:
    def sum_gradients(model: Leaves, rows: Batch, step: jax.Array, seed: jax.Array) -> Accumulator:
        seeded = strategy.with_seed(seed)
        local = strategy.accumulate(lambda i: seeded.gradient(model, rows, step, i))
        return strategy.sum_across_devices(local)

    def update(state: TrainState, total: Accumulator) -> StepResult:
        gradient = mean_gradient(total, strategy.gradient_scale, strategy.microbatches, rule.model)
        health = check_health(state.monitor, gradient, rule.spec)
        state, diagnostics = apply_if(
            health.should_update, rule, hyper, state, gradient, stores_updates=stores_updates
        )
        state = state._replace(step=state.step + 1, monitor=health.stats)
        return state, step_output(rule, hyper, state.step, gradient, health, diagnostics)

    with default_products(rule.spec.precision):  # Also for custom gradients and the optimizer.
        total = strategy.on_each_device(
            sum_gradients, state.model, batch, state.step + 1, hyper.seed
        )
        return strategy.on_whole_arrays(update, state, total)
