import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedkeel as fk
from fedkeel.engines import rewrites


def test_convolutions_in_any_layout_give_the_gradient_of_jax_itself():
    def loss(kernels, batch):
        first = jax.jit(lambda x, k: jax.lax.conv(x, k, (2, 1), "SAME"))(batch[0], kernels[0])
        line = jax.nn.relu(first).reshape(len(first), 3, -1)
        return jnp.mean(jax.checkpoint(lambda x, k: jax.lax.conv(x, k, (1,), "VALID"))(line, kernels[1]) ** 2)

    rng = np.random.default_rng(0)
    kernels, images = (
        [rng.normal(size=(3, 2, 3, 2)), rng.normal(size=(4, 3, 2))],
        rng.normal(size=(9, 2, 7, 5)),
    )
    result = fk.run(fk.Problem(loss, [(images[:2],), (images[2:],)], kernels), fk.FedAvg(step=1), rounds=1)
    with jax.enable_x64():
        gradient = jax.device_get(jax.grad(loss)(kernels, (images,)))
    assert result.engine == "compiled"
    for start, end, slope in zip(kernels, result.params, gradient, strict=True):
        np.testing.assert_allclose(end, start - slope)


def assert_same_gradient(function, *arguments):
    gradient = jax.grad(function, tuple(range(len(arguments))))
    with jax.enable_x64():
        ours, own = jax.jit(rewrites.rewritten(gradient))(*arguments), jax.jit(gradient)(*arguments)
    for found, expected in zip(ours, own, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize(
    ("window", "strides", "padding"),
    [
        ((1, 2, 2, 1), (1, 2, 2, 1), "VALID"),
        ((1, 1, 3, 2), (1, 1, 3, 2), "VALID"),
        ((1, 2, 2, 1), (1, 2, 2, 1), "SAME"),
        ((1, 3, 3, 1), (1, 2, 2, 1), "VALID"),
    ],
)
def test_max_pooling_sends_each_slope_where_jax_does_even_among_ties(window, strides, padding):
    def pooled(image):
        largest = jax.lax.reduce_window(image, -jnp.inf, jax.lax.max, window, strides, padding)
        return largest.ravel() @ jnp.arange(1.0, largest.size + 1)

    assert_same_gradient(pooled, np.random.default_rng(0).integers(3, size=(2, 7, 8, 5)).astype(float))


@pytest.mark.parametrize("engine", ["compiled", "eager"])
def test_a_first_layer_that_the_loop_holds_transposed_takes_the_steps_of_its_transpose(engine):
    rng = np.random.default_rng(0)
    clients, first = [(rng.normal(size=(rows, 520)),) for rows in (7, 9)], rng.normal(size=(130, 520)) / 30
    method = fk.Scaffold(step=0.1, local_steps=8, batch_size=4, momentum=0.5)
    flip = rewrites.first_layer_flip(fk.Vector.of(first), clients[0], 8)
    assert flip(fk.Vector.of(first)).tree.shape == (520, 130)
    out_in = fk.Problem(lambda w, batch: jnp.sin(batch[0] @ w.T).mean(), clients, first)
    in_out = fk.Problem(lambda w, batch: jnp.sin(batch[0] @ w).mean(), clients, first.T)
    flipped, plain = (fk.run(problem, method, 2, engine=engine).params for problem in (out_in, in_out))
    np.testing.assert_allclose(flipped, plain.T, atol=1e-13)
