import jax
import jax.numpy as jnp
import numpy as np
import pytest

from quadriga.train import Max, Mean, Min, Perplexity, Sum

VALUES = np.float32([[1, 2], [3, np.nan], [-9, 9], [-1, 0.5]])
WEIGHTS = np.float32([[1, 1], [2, 0], [0, 0], [1, 1]])
EXPECTED = {Mean: 8.5 / 6, Perplexity: np.exp(8.5 / 6), Sum: 8.5, Max: 3, Min: -1}

each_kind = pytest.mark.parametrize("kind", EXPECTED)


@each_kind
def test_values_without_weight_do_not_count_even_if_they_are_nan(kind):
    assert kind(VALUES, WEIGHTS).compute() == pytest.approx(EXPECTED[kind])


@each_kind
def test_merged_parts_give_the_metric_of_the_whole(kind):
    merged = kind(VALUES[:1], WEIGHTS[:1]).merge(kind(VALUES[1:], WEIGHTS[1:]))
    assert merged.compute() == pytest.approx(EXPECTED[kind])


def test_metrics_pass_through_has_aux_and_merge_in_a_users_own_pmap():
    def loss(scale, values, weights):
        return scale**2, [kind(scale * values, weights) for kind in EXPECTED]

    def step(values, weights):
        _, metrics = jax.grad(loss, has_aux=True)(1.0, values, weights)
        return [metric.across("batch") for metric in metrics]

    metrics = jax.pmap(step, "batch")(VALUES, WEIGHTS)
    for metric, expected in zip(metrics, EXPECTED.values(), strict=True):
        np.testing.assert_allclose(metric.compute(), [expected] * 4, rtol=1e-6)


def test_a_mean_of_nothing_is_zero():
    assert Mean(VALUES, np.zeros_like(WEIGHTS)).compute() == 0


def test_no_gradient_flows_into_a_weight():
    gradient = jax.grad(lambda weight: Mean(jnp.array([1.0, 5.0]), weight).compute())(jnp.ones(2))
    assert gradient.tolist() == [0, 0]


def test_half_precision_values_are_summed_in_float32():
    assert Sum(jnp.full(1000, 100, jnp.float16)).compute() == 100_000


@pytest.mark.parametrize(("values", "weight"), [((4,), (4, 1)), ((4, 1), (4,)), ((4, 2), (4,))])
def test_a_weight_that_would_broadcast_by_accident_is_refused(values, weight):
    with pytest.raises(ValueError, match="does not fit values of shape"):
        Mean(np.ones(values), np.ones(weight))
