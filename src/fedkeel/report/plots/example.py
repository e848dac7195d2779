"""The two-client example: two stable clients, one unstable server."""

from __future__ import annotations

from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np

from fedkeel.driver.run import run
from fedkeel.methods.fedavg import FedAvg
from fedkeel.methods.scaffold import Scaffold
from fedkeel.problems.quadratic import quadratic
from fedkeel.report.plots import style
from fedkeel.report.plots.style import BLUE, GREEN, GREY, RED, panels, styled

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from fedkeel.methods.base import Method
    from fedkeel.problems.problem import Problem

STEP, ROUNDS, SHOWN_STEPS = 1 / 9, 30, 9
LOSSES = ("x²/2 + 10x", "9x²/2 − 10x")


def _iterates(problem: Problem, method: Method, rounds: int, start: float = 1) -> np.ndarray:
    keywords: dict[str, Any] = {
        "keep_iterates": True,
        "stop_early": False,
        "eval_every": 0,
        "progress": False,
    }
    return np.ravel(
        run(problem, method, rounds, np.array([start]), engine="eager", **keywords).iterates or []
    )


@styled
def plot_two_clients() -> Figure:
    """Both clients' local maps, which contract, and the server under lagged SCAFFOLD at K = 1 and K = 9."""
    problem = quadratic([[[1.0]], [[9.0]]], [[10.0], [-10.0]])
    figure, axes = panels(4, 2, 3.1)
    local, ends = FedAvg(step=STEP), np.array([-12.0, 12.0])
    for client, panel in enumerate(axes[:2]):
        own = problem.subset([client])
        images = [_iterates(own, local, 1, end)[1] for end in ends]
        slope = (images[1] - images[0]) / (ends[1] - ends[0])
        path = np.repeat(_iterates(own, local, SHOWN_STEPS, 10), 2)
        panel.plot(ends, ends, color=GREY, linewidth=0.9, linestyle="--", label="no change")
        panel.plot(ends, images, color=BLUE, label="one local step")
        panel.plot(path[:-1], path[1:], color=GREEN, linewidth=1.1, label=f"{SHOWN_STEPS} steps from y = 10")
        panel.plot(
            *[(images[0] - slope * ends[0]) / (1 - slope)] * 2, "o", color=BLUE, ms=6, label="its minimiser"
        )
        panel.set(xlabel="y before a step", ylabel="y after it", xlim=ends, ylim=ends)
        panel.set_title(
            f"Client {client + 1}, {LOSSES[client]}: contracts, slope {Fraction(slope).limit_denominator(99)}"
        )
        panel.legend(loc="upper left")
    for local_steps, panel in zip((1, 9), axes[2:], strict=True):
        models = _iterates(problem, Scaffold(step=STEP, local_steps=local_steps, controls="lagged"), ROUNDS)
        grows = np.abs(models[-4:]).max() > abs(models[0])
        panel.axhline(0, color=GREY, linewidth=0.9, linestyle="--")
        panel.plot(models, marker="o", color=RED if grows else BLUE, linewidth=1.3)
        panel.set_title(f"Server, K = {local_steps}: {'a growing oscillation' if grows else 'converges'}")
        panel.set_ylabel("server model x")
        style.count_axis(panel, "round")
    return figure
