"""A Flax network with BatchNorm and dropout, trained on synthetic clients."""

import flax.linen as nn
import jax
import optax

import fedkeel as fk


class Network(nn.Module):
    @nn.compact
    def __call__(self, x, training):
        x = nn.BatchNorm(use_running_average=not training, momentum=0.9)(nn.Dense(32)(x))
        x = nn.Dropout(0.1, deterministic=not training)(nn.relu(x))
        return nn.Dense(10)(x)


def scores(params, inputs, buffers, key, training):
    variables = {"params": params, **buffers}
    return Network().apply(variables, inputs, training, rngs={"dropout": key}, mutable=["batch_stats"])


def loss(params, batch, buffers, key, training):
    output, buffers = scores(params, batch[0], buffers, key, training)
    return optax.softmax_cross_entropy_with_integer_labels(output, batch[1]).mean(), buffers


@jax.jit
def accuracy(params, batch, buffers, key):
    return (scores(params, batch[0], buffers, key, training=False)[0].argmax(axis=1) == batch[1]).mean()


train, test = fk.synthetic(clients=3, iid=True, seed=5)
buffers = Network().init(jax.random.key(0), train[0][0], training=False)
params = buffers.pop("params")

problem = fk.Problem(loss, train, params, buffers=buffers)
result = fk.run(problem, fk.Auto(batch_size=32), rounds=6, test=test, metrics=accuracy)
print(result.history[["round", "loss", "test_accuracy", "test_accuracy_worst"]].to_string(index=False))
variables = {"params": result.params, **result.buffers}
