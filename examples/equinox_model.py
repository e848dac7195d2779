"""An Equinox network with BatchNorm and dropout, trained on synthetic clients."""

import equinox as eqx
import jax
import optax

import fedkeel as fk


def network(key):
    first, second = jax.random.split(key)
    return eqx.nn.Sequential(
        [
            eqx.nn.Linear(60, 32, key=first),
            eqx.nn.BatchNorm(32, axis_name="rows", momentum=0.9, mode="batch"),
            eqx.nn.Lambda(jax.nn.relu),
            eqx.nn.Dropout(0.1),
            eqx.nn.Linear(32, 10, key=second),
        ]
    )


model, state = eqx.nn.make_with_state(network)(jax.random.key(0))
params, rest = eqx.partition(model, eqx.is_inexact_array)


def loss(params, batch, buffers, key, training):
    model = eqx.nn.inference_mode(eqx.combine(params, rest), not training)
    on_rows = jax.vmap(lambda x, key: model(x, buffers, key=key), out_axes=(0, None), axis_name="rows")
    output, buffers = on_rows(batch[0], jax.random.split(key, len(batch[0])))
    return optax.softmax_cross_entropy_with_integer_labels(output, batch[1]).mean(), buffers


train, test = fk.synthetic(clients=5, iid=True, seed=3)
problem = fk.Problem(loss, train, params, buffers=state)
result = fk.run(problem, fk.FedAdam(step=0.1, local_steps=20, batch_size=32, server_step=0.03), 10, test=test)
print(result.history[["round", "loss", "test_loss", "test_loss_worst"]].to_string(index=False))
trained, state = eqx.combine(result.params, rest), result.buffers
