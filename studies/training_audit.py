"""An audit of private training: planted rows, and the least ε that an attack on the trained model proves.

Each planted row has a feature of its own, and a fair coin decides whether it is in the data. The attack
reads that feature's weight. Two sabotaged versions show that the audit can fail.

python studies/training_audit.py [--planted 2000] [--rounds 100] [--epsilon 1]
"""

import argparse
import contextlib
from unittest import mock

import audit
import numpy as np

import fedkeel as fk
from fedkeel.deploy.site import private as real_site
from fedkeel.engines import private as simulation
from fedkeel.privacy.sampled import sensitivity
from fedkeel.problems.jax_clipping import JaxRowGradients

DELTA, ORDINARY, FEATURES, SITES = 1e-5, 600, 5, 3
EXTREME = 1e3  # a planted row's gradient, which clipping must bring down to that of the others


def loss(weights, batch):
    return ((batch[0] @ weights - batch[1]) ** 2).mean() / 2


def planted_problem(planted, seed=0):
    generator = np.random.default_rng(seed)
    included = generator.random(planted) < 0.5
    x = np.zeros((ORDINARY + planted, FEATURES + planted), "f4")
    x[:ORDINARY, :FEATURES], x[ORDINARY:, FEATURES:] = (
        generator.normal(size=(ORDINARY, FEATURES)),
        np.eye(planted),
    )
    y = np.r_[x[:ORDINARY].sum(axis=1), np.full(planted, EXTREME)].astype("f4")
    rows = generator.permutation(np.flatnonzero(np.r_[np.ones(ORDINARY, bool), included]))
    clients = [(x[part], y[part]) for part in np.array_split(rows, SITES)]
    return fk.Problem(loss, clients, np.zeros(x.shape[1], "f4")), included


def without_clipping():
    clipped = JaxRowGradients.clipped

    def whole(self, x, drawn, clip, key):
        for part in clipped(self, x, drawn, 1e9, key):
            yield part._replace(sums=[leaf * (1e9 / clip) for leaf in part.sums])

    return mock.patch.object(JaxRowGradients, "clipped", whole)


@contextlib.contextmanager
def with_a_tenth_of_the_noise():
    def tenth(values):
        return sensitivity(values) / 10

    with (
        mock.patch.object(simulation, "sensitivity", tenth),
        mock.patch.object(real_site, "sensitivity", tenth),
    ):
        yield


VERSIONS = {
    "as it is": contextlib.nullcontext,
    "without clipping": without_clipping,
    "with a tenth of the noise": with_a_tenth_of_the_noise,
}


def proven_epsilon(problem, included, version, epsilon, rounds):
    """With a fixed clip and no averaging, the last weights hold all that the sums showed of these rows."""
    with VERSIONS[version]():
        privacy = fk.Privacy(epsilon=epsilon, delta=DELTA)
        result = fk.run(problem, fk.PrivateSGD(step=0.1, clip=1), rounds, privacy=privacy, progress=False)
    return audit.in_one_run(result.params[FEATURES:], included, DELTA)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--planted", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--epsilon", type=float, nargs="+", default=[1, 3])
    options = parser.parse_args()
    problem, included = planted_problem(options.planted)
    for epsilon in options.epsilon:
        for version in VERSIONS:
            found = proven_epsilon(problem, included, version, epsilon, options.rounds)
            print(f"stated ε = {epsilon:g}, {version}: at least {found:.2f}")
