"""The workloads' models and local training in PyTorch, for the peers built on it."""

import functools

import torch
import torch.nn.functional as F
import torch_modules
import workloads
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def stacked(w):
    layers = [nn.Unflatten(1, (1, 28, 28))] if w.model == "cnn" else []
    for out, in_, *kernel in w.layers:
        if kernel:
            conv = nn.Conv2d(in_, out, tuple(kernel), padding="same")
            layers += [conv, nn.ReLU(), nn.MaxPool2d(2)]
            continue
        if layers and isinstance(layers[-1], nn.MaxPool2d):
            layers.append(nn.Flatten())
        layers += [nn.Linear(in_, out), nn.ReLU()]
    layers = nn.Sequential(*layers[:-1])
    with torch.no_grad():
        for p, value in zip(layers.parameters(), workloads.initial_weights(w), strict=True):
            p.copy_(torch.from_numpy(value))
    if w.model == "regularised":
        for at in range(len(layers) - 2, 0, -2):
            layers.insert(at + 1, nn.Dropout(0.2))
            layers.insert(at, nn.BatchNorm1d(layers[at - 1].out_features))
    # PyTorch's documented fast layout for convolutions on a CPU
    return layers.to(memory_format=torch.channels_last)


class Net(nn.Module):
    def __init__(self, w):
        super().__init__()
        self.binary = w.model == "logistic"
        torch.manual_seed(0)
        self.layers = stacked(w) if w.layers else torch_modules.MODULES[w.model]()
        self.to(DEVICE)

    def forward(self, x):
        return self.layers(x)

    def loss(self, x, y):
        if self.binary:
            return F.binary_cross_entropy_with_logits(self(x).squeeze(1), y)
        return F.cross_entropy(self(x), y)


def _tensors(w, x, y):
    y = torch.from_numpy(y).to(DEVICE)
    return torch.from_numpy(x).to(DEVICE), y.float() if w.model == "logistic" else y


@functools.cache
def data(w):
    return _tensors(w, *workloads.data(w))


def trainable(net):
    return [p for p in net.parameters() if p.requires_grad]


@torch.no_grad()
def probe_loss(w, net):
    return (net if w.layers else net.eval()).loss(*_tensors(w, *workloads.probe(w))).item()


def train_client(w, net, client):
    """Local SGD in place, on slices of tensors in memory: no DataLoader, no optimizer object."""
    x, y = (t[client] for t in data(w))
    params = trainable(net)
    for step in range(w.steps):
        start = step * w.batch % w.rows
        rows = slice(start, start + w.batch)
        grads = torch.autograd.grad(net.loss(x[rows], y[rows]), params)
        with torch.no_grad():
            for p, g in zip(params, grads, strict=True):
                p.sub_(g, alpha=w.lr)
