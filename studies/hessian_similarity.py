"""Benchmark F.1 of Tovmasyan et al. (2026): rounds of lagged SCAFFOLD against K, with rule and tuned steps.

python -m studies.hessian_similarity [--out FOLDER] [--jobs 2]
"""

import argparse
import math
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
from scipy.linalg import block_diag
from scipy.optimize import brentq

import fedkeel as fk
from fedkeel.report.plots import style

DELTAS = (0.01, 0.03, 0.1)
LOCAL_STEPS = tuple(2**power for power in range(9))
HORIZON, TARGET = 20_000, 1e-5
CLIENTS, WIDTH = 10, 160
CURVATURES = np.geomspace(1e-8, 1, WIDTH)  # so L = 1
START = {"w": np.full(WIDTH, math.sqrt(0.9 / WIDTH)), "z": np.array([math.sqrt(0.1), 0])}
MARGIN = 1e-5  # how closely the boundary is bracketed


def loss(params, batch):
    return (CURVATURES * params["w"] ** 2).sum() / 2 + ((batch[0] @ params["z"]) ** 2).mean()


def directions(delta):
    """Each client's √δ a_i."""
    angles = np.pi * np.arange(CLIENTS) / CLIENTS
    return math.sqrt(delta) * np.c_[np.cos(angles), np.sin(angles)]


def benchmark(delta):
    """f_i = ½ Σ λ_j w_j² + δ (a_i·z)²."""
    return fk.Problem(loss, [(row[None],) for row in directions(delta)], START)


def stiff_part(delta):
    """The benchmark with only the stiffest w_j. The others are uncoupled, and stable wherever it is."""
    return fk.quadratic([block_diag(CURVATURES[-1], 2 * np.outer(row, row)) for row in directions(delta)])


def scaffold(alpha, local_steps):
    return fk.Scaffold(step=float(alpha / local_steps), local_steps=local_steps, controls="lagged")


def rule(delta, local_steps):
    """The α = Kη of Proposition 1."""
    return 1 / max(1 / local_steps, 3 * math.sqrt(2) * delta)


def boundary(delta, local_steps):
    """The upper end of the stable α, by the paper's equation 221."""

    def excess(alpha):
        return 2 * alpha * delta + (1 - 2 * alpha * delta / local_steps) ** local_steps - 5

    most = 2 * local_steps
    return most if excess(most) < 0 else brentq(excess, 0, most)


def scores(problem, alphas, local_steps, horizon):
    """For each α, the first round from which the averaged iterate's loss stays at the target; or infinity."""
    methods = {str(alpha): scaffold(alpha, local_steps) for alpha in alphas}
    runs = fk.compare(
        problem, methods, horizon, tune_by="average_loss", baselines=False, stop_early=False, progress=False
    )
    rounds = runs.to_reach(TARGET).set_index("method")["rounds"].fillna(math.inf)
    return {alpha: rounds[str(alpha)] for alpha in alphas}


def tune(problem, delta, local_steps):
    """The paper's search, as a lower bound on each α's score: runs stop soon after the best has arrived."""
    theory, horizon = rule(delta, local_steps), max(2048 // local_steps, 64)
    coarse = sorted({theory, *np.geomspace(0.1 * theory, 0.99 * boundary(delta, local_steps), 40).tolist()})
    while min((found := scores(problem, coarse, local_steps, horizon)).values()) == math.inf:
        horizon *= 2
    best = coarse.index(min(coarse, key=found.get))
    fine = np.geomspace(coarse[max(best - 1, 0)], coarse[min(best + 1, len(coarse) - 1)], 22)[1:-1]
    found |= scores(problem, fine.tolist(), local_steps, horizon)
    return {alpha: min(score, horizon + 1) for alpha, score in sorted(found.items())}


def measure(delta, local_steps, horizon=HORIZON):
    problem, theory = benchmark(delta), rule(delta, local_steps)
    bounds, proven = tune(problem, delta, local_steps), {}
    # Whichever α leads is run to the full horizon, until one that has been keeps the lead.
    while (best := min(bounds, key=(bounds | proven).get)) not in proven or theory not in proven:
        proven |= scores(problem, list({best, theory} - set(proven)), local_steps, horizon)
    edge = boundary(delta, local_steps)
    inside, outside = (
        fk.stability(stiff_part(delta), scaffold(edge * factor, local_steps))
        for factor in (1 - MARGIN, 1 + MARGIN)
    )
    return {
        "delta": delta,
        "K": local_steps,
        "rule_alpha": theory,
        "rule_rounds": proven[theory],
        "tuned_alpha": best,
        "tuned_rounds": proven[best],
        "boundary": edge,
        "stable_inside": inside.stable,
        "stable_outside": outside.stable,
    }


@style.styled
def plot(table):
    figure, axes = style.panels(3, 3, 3.5)
    entries = []
    for (delta, rows), colour in zip(table.groupby("delta"), style.COLOURS, strict=False):
        for panel, column in zip(axes, ["rule_rounds", "tuned_rounds", "tuned_alpha"], strict=True):
            [line] = panel.plot(rows["K"], rows[column], "o-", color=colour)
        for panel in axes[:2]:
            panel.axvline(1 / delta, color=colour, linewidth=0.9, linestyle=":")
        axes[2].plot(rows["K"], rows["boundary"], color=colour, linewidth=1, linestyle="--")
        entries.append((line, f"δ = {delta}"))
    axes[1].sharey(axes[0])
    axes[0].autoscale()
    axes[0].set_ylabel("rounds to a loss of 10⁻⁵")
    axes[2].set_ylabel("α = Kη")
    titles = ["Steps from the rule (dotted: K = L/δ)", "Tuned steps", "Tuned α (dashed: the boundary)"]
    for panel, title in zip(axes, titles, strict=True):
        panel.set(title=title, xlabel="local steps K")
        style.log_scale(panel, "x")
        style.log_scale(panel)
        panel.set_xticks(LOCAL_STEPS[::2])
    style.legend_below(figure, entries)
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("docs/images"))
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    cases = [(delta, local_steps) for local_steps in LOCAL_STEPS[::-1] for delta in DELTAS]
    lines = joblib.Parallel(arguments.jobs)(joblib.delayed(measure)(*case) for case in cases)
    table = pd.DataFrame(lines).sort_values(["delta", "K"])
    table = table.astype({"rule_rounds": int, "tuned_rounds": int})
    print(table.to_string(index=False, float_format="{:.5g}".format))
    arguments.out.mkdir(parents=True, exist_ok=True)
    plot(table).savefig(arguments.out / "hessian-similarity.png", dpi=90)


if __name__ == "__main__":
    main()
