"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) as federated problems, with small networks in JAX."""

import gzip
import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

import fedkeel as fk


class Split(NamedTuple):
    clients: int
    by: str
    alpha: float = 0.1
    per_round: int | None = None


SPLITS = {
    "dirichlet": Split(10, "dirichlet"),
    "iid": Split(10, "iid"),
    "sampled": Split(100, "dirichlet", per_round=10),
    "shards": Split(10, "shards"),
    "sampled-shards": Split(100, "shards", per_round=10),
}


def load(folder):
    """The training and test pairs (images in [0, 1], labels), from the folder of the four gzip files."""

    def read(name, header):
        return np.frombuffer(gzip.decompress((Path(folder) / name).read_bytes()), np.uint8, offset=header)

    def pair(part):
        images = read(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 784) / np.float32(255)
        return images, read(f"{part}-labels-idx1-ubyte.gz", 8).astype(np.int32)

    return pair("train"), pair("t10k")


def layer(generator, inputs, outputs):
    """PyTorch's default start."""
    bound = inputs**-0.5
    return tuple(
        generator.uniform(-bound, bound, shape).astype("f4") for shape in [(outputs, inputs), outputs]
    )


def dense(layers, x, activation=jax.nn.relu):
    for weight, bias in layers[:-1]:
        x = activation(x @ weight.T + bias)
    return x @ layers[-1][0].T + layers[-1][1]


def convolutional(layers, x):
    """Two convolutions of 4 × 4 at a stride of 2, and a dense layer.

    They are written as products with patches, which XLA runs quickly on a CPU even inside a loop.
    """
    x = x.reshape(-1, 28, 28, 1)
    for weight, bias in layers[:2]:
        rows, half, _, channels = len(x), x.shape[1] // 2, *x.shape[2:]
        blocks = x[:, : 2 * half, : 2 * half].reshape(rows, half, 2, half, 2, channels)
        blocks = blocks.transpose(0, 1, 3, 2, 4, 5).reshape(rows, half, half, -1)
        corners = [blocks[:, i : half - 1 + i, j : half - 1 + j] for i in (0, 1) for j in (0, 1)]
        x = jax.nn.relu(jax.numpy.concatenate(corners, axis=-1) @ weight.T + bias)
    return dense(layers[2:], x.reshape(len(x), -1))


def recurrent(layers, x):
    """An LSTM of 32 units that reads an image as seven strips of four rows."""

    def read(carry, strip):
        state, cell = carry
        enter, forget, new, show = jax.numpy.split(strip + dense(layers[1:2], state), 4, axis=1)
        cell = jax.nn.sigmoid(forget) * cell + jax.nn.sigmoid(enter) * jax.nn.tanh(new)
        return (jax.nn.sigmoid(show) * jax.nn.tanh(cell), cell), None

    zero, strips = jax.numpy.zeros((len(x), 32), x.dtype), dense(layers[:1], x.reshape(-1, 7, 112))
    (state, _), _ = jax.lax.scan(read, (zero, zero), strips.transpose(1, 0, 2))
    return dense(layers[2:], state)


def attending(layers, x):
    """A transformer block of width 32 with two heads, on the same strips and their positions."""
    rows, norm = len(x), jax.nn.standardize
    x = dense(layers[:1], x.reshape(rows, 7, 112)) + dense(layers[1:2], np.eye(7, dtype="f4"))
    query, key, value = dense(layers[2:3], norm(x)).reshape(rows, 7, 3, 2, 16).transpose(2, 0, 3, 1, 4)
    mixed = jax.nn.softmax(query @ key.mT / 4) @ value
    x += dense(layers[3:4], mixed.transpose(0, 2, 1, 3).reshape(rows, 7, 32))
    x += dense(layers[4:6], norm(x))
    return dense(layers[6:], norm(x).mean(axis=1))


@dataclass(frozen=True, eq=False)
class Network:
    shapes: list[tuple[int, int]]
    scores: object

    def loss(self, params, batch):
        chances = jax.nn.log_softmax(self.scores(params, batch[0]))
        return -(chances * jax.nn.one_hot(batch[1], 10)).sum(axis=1).mean()

    def accuracy(self, params, batch):
        return (self.scores(params, batch[0]).argmax(axis=1) == batch[1]).mean()


NETWORKS = {
    "mlp": Network([(784, 64), (64, 10)], dense),
    "wide": Network([(784, 512), (512, 10)], dense),
    "cnn": Network([(16, 8), (128, 16), (400, 10)], convolutional),
    "lstm": Network([(112, 128), (32, 128), (32, 10)], recurrent),
    "transformer": Network([(112, 32), (7, 32), (32, 96), (32, 32), (32, 64), (64, 32), (32, 10)], attending),
    "deep": Network(list(itertools.pairwise([784, 48, 48, 48, 48, 10])), dense),
    "tanh": Network([(784, 32), (32, 32), (32, 10)], lambda layers, x: dense(layers, 4 * x - 1, jax.nn.tanh)),
}


def build(train, network, split, seed):
    """The problem of one network on one split. The seed fixes the split and the start."""
    images, labels = train
    clients, by, alpha, _ = SPLITS[split]
    parts = fk.partition(labels, clients, by=by, alpha=alpha, seed=seed)
    generator = np.random.default_rng(seed)
    start = [layer(generator, *shape) for shape in NETWORKS[network].shapes]
    return fk.Problem(NETWORKS[network].loss, [(images[part], labels[part]) for part in parts], start)
