"""Four unlike small networks, and random settings for them."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import load_digits
from torch import nn

import fedkeel as fk
from studies.noisy_runs import Setting, method_of

ROUNDS = 100
STEPS_TRIED = 10  # for each draw of the other settings, which share a compilation


class Attention(nn.Module):
    """One transformer block over the eight lines of an image."""

    def __init__(self, width=16):
        super().__init__()
        self.embed, self.places = nn.Linear(8, width), nn.Parameter(0.3 * torch.randn(8, width))
        self.keys, self.norm = nn.Linear(width, width), nn.LayerNorm(width)
        self.mix, self.head = nn.Linear(width, width), nn.Linear(width, 10)

    def forward(self, images):
        lines = self.embed(images.reshape(-1, 8, 8)) + self.places
        lines = lines + torch.softmax(self.keys(lines) @ lines.transpose(1, 2) / 4, -1) @ lines
        return self.head(nn.functional.gelu(self.mix(self.norm(lines))).mean(1))


def on_digits(module, clients, alpha):
    images, labels = load_digits(return_X_y=True)
    images, labels = torch.tensor(images[:900] / 16, dtype=torch.float32), labels[:900]
    parts = [
        (images[rows], torch.tensor(labels[rows])) for rows in fk.partition(labels, clients, alpha=alpha)
    ]
    return fk.from_torch(module, nn.CrossEntropyLoss(), parts)


def on_heart(module, folder):
    """Each patient's highest heart rate, from the other columns, at four hospitals."""
    columns = ["age", "sex", "cp", "trestbps", "exang", "oldpeak", "disease", "thalach"]
    tables = {path.stem: pd.read_csv(path)[columns] for path in sorted(Path(folder).glob("heart/*.csv"))}
    rows = pd.concat(tables).dropna()
    rows = (rows - rows.mean()) / rows.std()
    parts = [torch.tensor(rows.loc[name].to_numpy(), dtype=torch.float32) for name in tables]
    return fk.from_torch(module, nn.MSELoss(), [(part[:, :-1], part[:, -1:]) for part in parts])


def networks(folder, seed):
    """Each problem, with the range of log₂ of its steps."""
    torch.manual_seed(seed)
    relu = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 10))
    layers = nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 4, 3, 2, 1), nn.ReLU(), nn.Flatten(), nn.Linear(64, 10)
    tanh = nn.Sequential(nn.Linear(7, 24), nn.Tanh(), nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 1))
    return {
        "ReLU": (on_digits(relu, 8, 0.3), (-6, 2.5)),
        "convolution": (on_digits(nn.Sequential(*layers), 4, 1.0), (-5, 4)),
        "tanh regression": (on_heart(tanh, folder), (-7, 0)),
        "attention": (on_digits(Attention(), 4, 0.5), (-5, 4)),
    }


def network_settings(folder, count, seed):
    rng, problems = np.random.default_rng(seed), list(networks(folder, seed).items())
    for number in range(count // STEPS_TRIED):
        name, (problem, powers) = problems[number % len(problems)]
        kind = str(rng.choice(["fedavg", "fedavg", "fedprox", "momentum", "path", "lagged"]))
        cohort = len(problem) // 2 if rng.random() < 0.4 else None
        options = {"clients_per_round": cohort, "dropout": 0.2 * bool(rng.random() < 0.25)}
        local_steps = int(rng.choice([4, 10]))
        for power in rng.uniform(*powers, STEPS_TRIED):
            method = method_of(kind, float(f"{2**power:.3g}"), local_steps=local_steps, batch_size=16)
            yield Setting(name, problem, method, options)
