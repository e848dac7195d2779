"""Untuned Auto against methods whose grids grow until their best setting lies inside.

Each method is tuned on the first seed, by its test accuracy at its best scored round, which favours it.
The best of them is then run on every seed, as Auto is.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import fedkeel as fk

STEPS = [float(f"{digit}e{power}") for power in range(-6, 2) for digit in (1, 3)]
MOMENTA = [0.0, 0.5, 0.7, 0.9, 0.97, 0.99]


@dataclass
class Family:
    kind: type
    first: dict
    """The settings that are tuned, where their search begins."""
    fixed: dict = field(default_factory=dict)


def families(names, sgd=0.1, adamw=3e-3):
    """With first guesses at the local steps. FedAvgM's grid holds FedAvg, at a momentum of 0."""
    known = {
        "FedAvg": Family(fk.FedAvg, {"step": sgd}),
        "SCAFFOLD": Family(fk.Scaffold, {"step": sgd}),
        "FedAvgM": Family(fk.FedAvgM, {"step": sgd, "server_momentum": 0.9}),
        "FedAdam": Family(fk.FedAdam, {"step": sgd, "server_step": 0.03}),
        "AdamW": Family(fk.FedAvg, {"step": adamw}, {"local_optimizer": "adamw"}),
    }
    return {name: known[name] for name in names or known}


def add_options(parser, methods):
    parser.add_argument("--methods", nargs="+", choices=families(None), default=methods)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--cache", type=Path, help="a JSON file that keeps the tuned methods' runs")


def climb(score, best):
    """The settings whose neighbours, along each setting's ladder, all score no higher."""
    while True:
        around = [best]
        for name, value in best.items():
            ladder = MOMENTA if "momentum" in name else STEPS
            at = ladder.index(value)
            around += [best | {name: other} for other in ladder[max(at - 1, 0) : at + 2]]
        if (top := max(around, key=score)) == best:
            return best
        best = top


@dataclass
class Contest:
    name: str
    build: object
    """`build(seed)` gives the problem, and the test accuracy as a function of a round's parameters."""
    rounds: int
    local: dict
    seeds: list
    cache: Path | None = None
    scored_every: int = 1
    per_round: int | None = None

    def __post_init__(self):
        self.runs = json.loads(self.cache.read_text()) if self.cache and self.cache.exists() else {}

    def run(self, method, seed, every):
        """For each scored round, the test accuracy and the bytes so far. A diverged run scores 0."""
        problem, accuracy = self.build(seed)
        curve = np.zeros((self.rounds // every, 2))

        def score(row, params):
            if row["round"] % every == 0:
                curve[row["round"] // every - 1] = accuracy(params), row["bytes_up"] + row["bytes_down"]

        settings = {"clients_per_round": self.per_round, "eval_every": 0, "stop_early": False}
        result = fk.run(problem, method, self.rounds, seed=seed, callback=score, progress=False, **settings)
        assert result.ledger.exchanges <= self.rounds
        return curve.tolist()

    def curves(self, family, settings, seeds):
        method = family.kind(**self.local, **family.fixed, **settings)
        for seed in seeds:
            if (key := f"{self.name} {seed} {method.label}") not in self.runs:
                self.runs[key] = self.run(method, seed, self.scored_every)
                if self.cache:
                    self.cache.write_text(json.dumps(self.runs))
        return np.mean([self.runs[f"{self.name} {seed} {method.label}"] for seed in seeds], axis=0)

    def tuned(self, family):
        """The best settings on the first seed, and their accuracy there."""

        def score(settings):
            return self.curves(family, settings, self.seeds[:1])[:, 0].max()

        best = climb(score, family.first)
        return best, score(best)

    def report(self, rivals):
        print(f"\n{self.name}: test accuracy within {self.rounds} exchanges", flush=True)
        found = {}
        for name, family in rivals.items():
            found[name] = settings, accuracy = self.tuned(family)
            print(f"  {name:12} {accuracy:.3f} on the first seed, at {settings}", flush=True)
        name = max(found, key=lambda name: found[name][1])
        target, budget = self.curves(rivals[name], found[name][0], self.seeds).max(axis=0)
        print(f"  The best, {name}, has {target:.3f} in the mean of {len(self.seeds)} seeds.", flush=True)
        runs = np.array([self.run(fk.Auto(**self.local), seed, 1) for seed in self.seeds])
        accuracy, sent = runs.mean(axis=0).T
        reached, frugal = np.flatnonzero(accuracy >= target), accuracy[sent <= budget]
        print(f"  {'Auto':12} last {accuracy[-1]:.3f}, by seed {runs[:, -1, 0].round(3)}", flush=True)
        if len(accuracy) > 1:
            print(f"  On the best method's bytes Auto has {frugal[-1]:.3f}.", end=" ")
            print(f"Exchanges to its accuracy: {reached[0] + 1 if len(reached) else 'never'}", flush=True)


class ModuleContest(Contest):
    """For PyTorch. The accuracy is a function of the trained module, so only the last round is scored."""

    def run(self, method, seed, every):
        problem, accuracy = self.build(seed)
        result = fk.run(problem, method, self.rounds, seed=seed, eval_every=0, progress=False)
        return [[accuracy(result.module), result.ledger.bytes_up + result.ledger.bytes_down]]
