"""FedAvg with fedjax's own fed_avg algorithm.

By default with its jit client backend. With its pmap backend (older JAX only), one device a core:
    XLA_FLAGS=--xla_force_host_platform_device_count=2 python google_fedjax.py W1
"""

import fedjax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import workloads

if not hasattr(jax, "tree_map"):  # fedjax 0.0.17 calls this alias, which JAX 0.6 removed
    jax.tree_map = jax.tree_util.tree_map


def initial_params(w):
    """The shared weights as (weight, bias) pairs in JAX's layouts (HWIO; in, out)."""
    weights = workloads.initial_weights(w)
    params = []
    for weight, bias in zip(weights[::2], weights[1::2], strict=True):
        if weight.ndim == 4:
            weight = weight.transpose(2, 3, 1, 0)
        elif params and params[-1][0].ndim == 4:  # its inputs come as HWC here, not CHW
            weight = weight.reshape(-1, 64, 7, 7).transpose(2, 3, 1, 0).reshape(64 * 49, -1)
        else:
            weight = weight.T
        params.append((jnp.asarray(weight), jnp.asarray(bias)))
    return params


def forward(params, x):
    if params[0][0].ndim == 4:
        x = x.reshape(-1, 28, 28, 1)
    for weight, bias in params[:-1]:
        if weight.ndim == 4:
            layout = ("NHWC", "HWIO", "NHWC")
            x = jax.lax.conv_general_dilated(x, weight, (1, 1), "SAME", dimension_numbers=layout)
            n, height, width, channels = x.shape
            x = jax.nn.relu(x + bias).reshape(n, height // 2, 2, width // 2, 2, channels)
            x = x.max((2, 4))
        else:
            x = jax.nn.relu(x.reshape(len(x), -1) @ weight + bias)
    weight, bias = params[-1]
    return x @ weight + bias


def loss(params, batch, rng=None):
    logits = forward(params, batch["x"])
    if logits.shape[1] == 1:
        return optax.sigmoid_binary_cross_entropy(logits[:, 0], batch["y"]).mean()
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()


def main():
    w = workloads.WORKLOADS[workloads.parser(__doc__).parse_args().workload]
    clients = [
        fedjax.ClientDataset({"x": x, "y": y.astype(np.int32)})
        for x, y in zip(*workloads.data(w), strict=True)
    ]
    backend = "pmap" if jax.local_device_count() > 1 else "jit"
    fedjax.set_for_each_client_backend(backend)
    algorithm = fedjax.algorithms.fed_avg.federated_averaging(
        jax.grad(loss),
        client_optimizer=fedjax.optimizers.sgd(w.lr),
        server_optimizer=fedjax.optimizers.sgd(1.0),
        client_batch_hparams=fedjax.ShuffleRepeatBatchHParams(
            batch_size=w.batch, num_epochs=None, num_steps=w.steps, skip_shuffle=True
        ),
    )
    state = algorithm.init(initial_params(w))
    key = jax.random.PRNGKey(0)  # required, but no model here draws from it

    watch = workloads.Stopwatch("fedjax", w)
    for round_ in range(w.rounds):
        cohort = [(b"%d" % c, clients[c], key) for c in workloads.cohort(w, round_)]
        state, _ = algorithm.apply(state, cohort)
        jax.block_until_ready(state.params)
        watch.end_of_round()

    batch = dict(zip("xy", workloads.probe(w), strict=True))
    losses = (loss(params, batch) for params in (initial_params(w), state.params))
    watch.report(*losses, jax=jax.__version__, backend=backend)


if __name__ == "__main__":
    main()
