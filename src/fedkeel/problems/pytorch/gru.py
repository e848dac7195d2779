"""`torch.gru` as a scan in JAX. An LSTM needs none: on a CPU it has a fused kernel, which is as quick."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from fedkeel.randomness import coins
from fedkeel.vector import Array, Key


def gru(
    x: Array, starts: Array, weights: list[Array], *settings: Any, keys: Iterator[Key]
) -> tuple[Array, Array]:
    _, layers, dropout, training, bidirectional, batch_first = settings
    x, each = x.swapaxes(0, 1) if batch_first else x, len(weights) // len(starts)
    ends: list[Array] = []
    for layer in range(layers):
        if layer and training and dropout:
            x = x * coins(next(keys), x.shape, 1 - dropout) / (1 - dropout)
        outputs = []
        for backwards in (False, True)[: 1 + bidirectional]:
            at = len(ends)
            end, output = _one_way(x, starts[at], backwards, *weights[at * each : (at + 1) * each])
            ends.append(end)
            outputs.append(output)
        x = jnp.concatenate(outputs, -1)
    return x.swapaxes(0, 1) if batch_first else x, jnp.stack(ends)


def _one_way(
    x: Array, start: Array, backwards: bool, of_input: Array, of_state: Array, *biases: Array
) -> tuple[Array, Array]:
    (input_bias, state_bias), transposed = biases or (0, 0), of_state.T

    def step(state: Array, from_input: Array) -> tuple[Array, Array]:
        new, old = jnp.split(from_input, 3, -1), jnp.split(state @ transposed + state_bias, 3, -1)
        reset, update = jax.nn.sigmoid(new[0] + old[0]), jax.nn.sigmoid(new[1] + old[1])
        candidate = jnp.tanh(new[2] + reset * old[2])
        state = candidate + update * (state - candidate)
        return state, state

    return jax.lax.scan(step, start, x @ of_input.T + input_bias, reverse=backwards)
