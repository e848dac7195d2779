"""The linear part of a round on quadratic clients, written out by hand."""

import numpy as np


def random_clients(seed, clients, size):
    """Positive definite Hessians, linear terms and unequal weights."""
    rng = np.random.default_rng(seed)
    roots = rng.normal(size=(clients, size, size))
    hessians = roots @ roots.swapaxes(1, 2) + 0.1 * np.eye(size)
    return hessians, rng.normal(size=(clients, size)), rng.dirichlet(np.ones(clients))


def local_maps(hessians, step, local_steps):
    """M_i = (I − ηH_i)^K and S_i = η Σ_{k<K} (I − ηH_i)^k."""
    one = np.eye(hessians.shape[1]) - step * hessians
    powers = [np.linalg.matrix_power(one, k) for k in range(local_steps + 1)]
    return powers[-1], step * sum(powers[:-1])


def round_matrix(kind, hessians, weights, step, local_steps, mu=0.0):
    def mean(matrices):
        return np.tensordot(weights, matrices, 1)

    count, size = hessians.shape[:2]
    identity, pooled = np.eye(size), mean(hessians)
    ends, sums = local_maps(hessians + mu * identity, step, local_steps)
    if kind == "fedavg":
        return mean(ends + mu * sums)
    if kind == "fresh":
        return identity - mean(sums) @ pooled
    if kind == "lagged":
        return np.block([[mean(ends), mean(sums @ (hessians - pooled))], [identity, 0 * identity]])
    # Path controls, on the state (x, c_1, …, c_N) with c derived from the c_i.
    x, *own = np.split(np.eye((count + 1) * size), count + 1)
    gaps = np.array(own) - mean(own)
    y = ends @ x + sums @ gaps
    return np.vstack([mean(y), *(gaps + (x - y) / (local_steps * step))])


def radius(matrix):
    return np.abs(np.linalg.eigvals(matrix)).max()
