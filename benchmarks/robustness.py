"""Auto on seeded random strongly convex problems, and the trigger on random quadratics.

python benchmarks/robustness.py [--problems 1000] [--trigger-problems 60]
"""

import argparse
import dataclasses
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit

import fedkeel as fk
from fedkeel.problems.objective import Objective

KINDS = ("quadratic", "binomial", "poisson")
LIMIT = 2000


@dataclass(frozen=True)
class Scaled(Objective):
    """Another loss times a constant."""

    loss_of: Objective
    factor: float

    def loss(self, x, batch, weights):
        return self.factor * self.loss_of.loss(x, batch, weights)

    def gradient(self, x, batch, weights):
        return self.factor * self.loss_of.gradient(x, batch, weights)

    def hessian_product(self, x, direction, batch, weights):
        return self.factor * self.loss_of.hessian_product(x, direction, batch, weights)


@dataclass(frozen=True)
class Case:
    problem: fk.Problem
    start: np.ndarray
    minimum: float
    facts: dict


def rotation(rng, size):
    return np.linalg.qr(rng.normal(size=(size, size)))[0]


def quadratic_clients(rng, size, clients, condition, unlike):
    """Hessians whose mean has exactly this condition number, from equal ones to ones of rank one."""
    ranks = rng.integers(1, size + 1, clients) if unlike > 0.5 else np.full(clients, 2 * size)
    ranks[0] = max(ranks[0], size)
    factors = [rng.normal(size=(size, rank)) * np.exp(3 * unlike * rng.normal()) for rank in ranks]
    own = np.array([factor @ factor.T for factor in factors]) + 1e-3 * np.eye(size)
    whiten = np.linalg.inv(np.linalg.cholesky(own.mean(axis=0)))
    mixed = (1 - unlike) * np.eye(size) + unlike * whiten @ own @ whiten.T
    root = rotation(rng, size) * np.geomspace(1, condition**-0.5, size)
    hessians = root @ mixed @ root.T
    return (hessians + hessians.transpose(0, 2, 1)) / 2


def glm_clients(rng, size, clients, condition, unlike, family):
    """Sites of 2 to 200 rows with their own centres and spreads. The first has one outcome value."""
    mixing = np.geomspace(1, condition**-0.5, size)[:, None] * rotation(rng, size)
    truth = np.linalg.solve(mixing, rng.normal(size=size)) / size**0.5
    sites = []
    for rows in np.geomspace(2, 200, 50).astype(int)[rng.integers(0, 50, clients)]:
        spread = np.exp(unlike * rng.normal(size=size) / 2)
        design = (rng.normal(size=(rows, size)) * spread + unlike * rng.normal(size=size)) @ mixing
        predictor = np.clip(design @ truth + unlike * rng.normal(), -6, 6)
        drawn = rng.poisson(np.exp(predictor)) if family == "poisson" else rng.random(rows) < expit(predictor)
        sites.append((design, drawn * float(bool(sites))))
    return sites


def glm_terms(sites, family, l2, w):
    """The pooled loss and gradient, and each site's Hessian, written without the library."""
    design, outcome = (np.concatenate(part) for part in zip(*sites, strict=True))
    mean = np.exp if family == "poisson" else expit
    variance = np.exp if family == "poisson" else lambda z: expit(z) * expit(-z)
    z = design @ w
    loss = np.mean((np.exp(z) if family == "poisson" else np.logaddexp(0, z)) - outcome * z) + l2 * w @ w / 2
    hessians = [(x.T * variance(x @ w)) @ x / len(x) + l2 * np.eye(len(w)) for x, _ in sites]
    return loss, (mean(z) - outcome) @ design / len(z) + l2 * w, np.array(hessians)


def glm_minimiser(sites, family, l2):
    """Damped Newton steps on the pooled rows."""
    shares = np.array([len(y) for _, y in sites]) / sum(len(y) for _, y in sites)
    w = np.zeros(sites[0][0].shape[1])
    for _ in range(200):
        loss, gradient, hessians = glm_terms(sites, family, l2, w)
        step = np.linalg.solve(np.tensordot(shares, hessians, 1), gradient)
        if gradient @ step < 1e-14 * max(abs(loss), 1e-3):
            return w - step, shares
        with np.errstate(all="ignore"):
            while not glm_terms(sites, family, l2, w - step)[0] <= loss:
                step = step / 2
        w = w - step
    raise ArithmeticError("the reference solver did not converge")


def random_case(seed):
    rng = np.random.default_rng(seed)
    kind, size, clients = KINDS[seed % 3], int(rng.integers(1, 51)), int(rng.integers(2, 13))
    condition = 10 ** min(rng.uniform(0, 6.5), 6)
    unlike, scale = np.clip(rng.uniform(-0.1, 1.1), 0, 1), 10 ** rng.uniform(-3, 3)
    if kind == "quadratic":
        hessians = scale * quadratic_clients(rng, size, clients, condition, unlike)
        best, offsets = rng.normal(size=size), scale * rng.normal(size=(clients, size))
        if seed % 2:  # every direction then holds a like share of the first gap
            best = np.linalg.solve(np.linalg.cholesky(hessians.mean(axis=0) / scale).T, best)
        shares = np.full(clients, 1 / clients)
        problem = fk.quadratic(hessians, offsets - offsets.mean(axis=0) - hessians @ best)
        start, minimum = np.zeros(size), -best @ hessians.mean(axis=0) @ best / 2
    else:
        sites, l2 = glm_clients(rng, size, clients, condition, unlike, kind), 1 / condition
        best, shares = glm_minimiser(sites, kind, l2)
        minimum, _, hessians = glm_terms(sites, kind, l2, best)
        plain = fk.glm(sites, kind, l2)
        problem = fk.Problem(Scaled(plain.objective, scale), list(plain.clients), np.zeros(size))
        start, minimum = rng.normal(size=size) * (seed % 2) / 2, scale * minimum
    pooled = np.tensordot(shares, hessians, 1)
    spread = np.tensordot(shares, (hessians - pooled) @ (hessians - pooled), 1)
    # Over the pooled L: over the largest client's, δ/L cannot pass 1/2 for convex clients.
    ratio = np.linalg.norm(spread, 2) ** 0.5 / np.linalg.norm(pooled, 2)
    facts = {
        "kind": kind,
        "size": size,
        "condition": np.linalg.cond(pooled),
        "delta/L": ratio,
        "scale": scale,
    }
    return Case(problem, start, minimum, facts)


def exchanges_to(history, minimum, gap):
    """The exchanges after which (f − f*)/(f(start) − f*) is first at most `gap`; infinity if never."""
    reached = history[history.loss - minimum <= gap * (history.loss.iloc[0] - minimum)]
    return reached.exchanges.iloc[0] if len(reached) else np.inf


def solve(case):
    result = fk.run(case.problem, fk.Auto(), rounds=LIMIT - 1, start=case.start)
    loss = result.history.loss
    return {
        "exchanges": exchanges_to(result.history, case.minimum, 1e-8),
        "to stop": result.history.exchanges.iloc[-1],
        "converged": result.status == "converged",
        "rise": max(loss.diff().max(), 0) / (loss.iloc[0] - case.minimum),
    }


def unlike_quadratic(seed, clients=6, size=8):
    """Independent Wishart Hessians. Returns the problem, its L and its minimum."""
    rng = np.random.default_rng(seed)
    factors, linear = rng.normal(size=(clients, size, size)), rng.normal(size=(clients, size))
    hessians = factors @ factors.transpose(0, 2, 1) / size + 0.01 * np.eye(size)
    minimum = -linear.mean(axis=0) @ np.linalg.solve(hessians.mean(axis=0), linear.mean(axis=0)) / 2
    return fk.quadratic(hessians, linear), np.linalg.eigvalsh(hessians).max(), minimum


def trigger_counts(seed):
    problem, smoothness, minimum = unlike_quadratic(seed)
    shipped = fk.TriggeredScaffold(step=1 / smoothness, local_steps=256)
    methods = {
        "one step": fk.GradientDescent(step=1 / smoothness),
        "trigger": shipped,
        "trigger, secants=0": dataclasses.replace(shipped, secants=0),
    }
    counts = {}
    for name, method in methods.items():
        history = fk.run(problem, method, rounds=1000).history
        counts[name] = exchanges_to(history, minimum, 1e-10)
        counts[f"{name}: gradients"] = history.gradient_evaluations[history.exchanges <= counts[name]].max()
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=1000)
    parser.add_argument("--trigger-problems", type=int, default=60)
    arguments = parser.parse_args()
    if arguments.problems:
        table = pd.DataFrame(
            [(case := random_case(s)).facts | solve(case) for s in range(arguments.problems)]
        )
        print(table.describe(percentiles=[0.5, 0.99]).to_string(float_format="%.3g"))
        print(table.groupby("kind").exchanges.agg(["median", "max"]))
        print(f"reached 1e-8 within {LIMIT} exchanges: {(table.exchanges <= LIMIT).sum()} of {len(table)}")
        print(
            f"stopped by itself: {table.converged.sum()}; loss rose by over 1e-8: {(table.rise > 1e-8).sum()}"
        )
    if arguments.trigger_problems:
        table = pd.DataFrame(map(trigger_counts, range(arguments.trigger_problems)))
        print(table.agg(["median", "max"]).T)
        for name in ("trigger", "trigger, secants=0"):
            print(f"{name}: median saving {(table['one step'] / table[name]).median():.2f}x")


if __name__ == "__main__":
    main()
