"""The workloads through fedkeel's public interface, with shuffled batches and sampled clients."""

import itertools
import json
import statistics
import time

import numpy as np
import workloads

import fedkeel as fk


def jax_loss(params, batch):
    import jax
    import jax.numpy as jnp

    x, y = batch
    if params[0].ndim == 4:
        x = x.reshape(-1, 28, 28, 1)
    for weight, bias in zip(params[:-2:2], params[1:-2:2], strict=True):
        if weight.ndim == 4:
            layout = ("NHWC", "HWIO", "NHWC")
            x = jax.lax.conv_general_dilated(x, weight, (1, 1), "SAME", dimension_numbers=layout)
            n, height, width, channels = x.shape
            x = jax.nn.relu(x + bias).reshape(n, height // 2, 2, width // 2, 2, channels).max((2, 4))
        else:
            x = jax.nn.relu(x.reshape(len(x), -1) @ weight.T + bias)
    logits = x @ params[-2].T + params[-1]
    if logits.shape[1] == 1:
        return jnp.mean(jax.nn.softplus(logits[:, 0]) - y * logits[:, 0])
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), y[:, None], axis=1).mean()


def through_jax(w):
    """The problem, and the loss on the probe rows as a function of a result."""
    params = workloads.initial_weights(w)
    if w.model == "cnn":  # the same model as the peers', with its channels last
        params[0], params[2] = (kernel.transpose(2, 3, 1, 0) for kernel in params[:3:2])
        params[4] = params[4].reshape(-1, 64, 49).transpose(0, 2, 1).reshape(-1, 64 * 49)
    problem = fk.Problem(jax_loss, list(zip(*workloads.data(w), strict=True)), params)
    return problem, lambda result: float(jax_loss(result.params, workloads.probe(w)))


def through_torch(w, compile):
    import torch.nn.functional as F
    import torch_models

    def logit_loss(output, target):
        return F.binary_cross_entropy_with_logits(output.squeeze(1), target)

    loss = logit_loss if w.model == "logistic" else F.cross_entropy
    clients = list(zip(*torch_models.data(w), strict=True))
    problem = fk.from_torch(torch_models.Net(w), loss, clients, compile=compile)
    return problem, lambda result: torch_models.probe_loss(w, result.module)


def main():
    parser = workloads.parser(__doc__)
    parser.add_argument("--through", choices=["jax", "torch", "torch-plain"], default="jax")
    parser.add_argument("--method", choices=["FedAvg", "Scaffold"], default="FedAvg")
    args = parser.parse_args()
    w = workloads.WORKLOADS[args.workload]
    problem, probe = through_jax(w) if args.through == "jax" else through_torch(w, args.through == "torch")
    method = getattr(fk, args.method)(step=w.lr, local_steps=w.steps, batch_size=w.batch)

    def run(rounds):
        return fk.run(problem, method, rounds=rounds, clients_per_round=w.per_round, eval_every=0)

    run(1)
    first_round_s = workloads.process_age()
    run(w.warmup)
    # Whole calls of fk.run, so that its set-up, history and diagnostics are all in the figure.
    ends = [time.perf_counter()]
    for _ in range(1 if w.timed < 10 else 3):
        result = run(w.timed)
        ends.append(time.perf_counter())
    losses = probe(run(0)), probe(result)
    if result.rounds != w.timed or not losses[1] < losses[0]:
        raise SystemExit(f"the run did not learn: {result.message} {losses}")
    seconds = statistics.median(b - a for a, b in itertools.pairwise(ends))
    line = {
        "peer": f"fedkeel-{args.through}",
        "workload": w.name,
        "ms_per_round": round(1000 * seconds / w.timed, 3),
        "first_round_s": round(first_round_s, 2),
        "loss": np.round(losses, 5).tolist(),
        "method": args.method,
        "engine": result.engine,
    }
    print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
