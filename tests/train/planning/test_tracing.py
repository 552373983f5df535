import jax
import pytest

from quadriga.train.planning.tracing import with_loss_axis
from tests.support.training.small_tasks import mlp_task


@pytest.mark.parametrize(
    "collective", [jax.lax.psum, jax.lax.all_gather, lambda _, axis: jax.lax.axis_index(axis)]
)
def test_the_axis_of_a_collective_is_read_from_each_of_jaxs_errors(collective):
    def run(axis):
        jax.make_jaxpr(lambda x: collective(x, "rows"), axis_env=[(axis, 2)] if axis else None)(1.0)
        return axis

    assert with_loss_axis(mlp_task(), run) == "rows"
