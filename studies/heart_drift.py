"""How far FedAvg ends from centralised descent with as many steps, against the number of local steps K.

python -m studies.heart_drift DATA/heart
"""

import numpy as np
import pandas as pd

import fedkeel as fk
from fedkeel.report.plots import style
from studies.heart import command, shuffled

LOCAL_STEPS = [1, 2, 4, 8, 16, 32, 64]
STEP, ROUNDS, MU, SHUFFLES = 0.5, 200, 1.0, 10


def measure(clients):
    """The distance between the last models, in standardised coefficients."""
    real = fk.glm(clients)
    dealt = [fk.glm(shuffled(clients, seed)) for seed in range(SHUFFLES)]

    def end(problem, method, rounds=ROUNDS):
        return fk.run(problem, method, rounds, eval_every=0, stop_early=False, progress=False).params

    def distances(count):
        central = end(real, fk.GradientDescent(step=STEP), ROUNDS * count)
        fedavg, fedprox = (
            fk.FedAvg(step=STEP, local_steps=count),
            fk.FedProx(step=STEP, local_steps=count, mu=MU),
        )
        return {
            "FedAvg, by hospital": np.linalg.norm(end(real, fedavg) - central),
            f"FedProx (μ = {MU:g}), by hospital": np.linalg.norm(end(real, fedprox) - central),
            "FedAvg, rows shuffled": np.median([np.linalg.norm(end(iid, fedavg) - central) for iid in dealt]),
        }

    return pd.DataFrame(map(distances, LOCAL_STEPS), pd.Index(LOCAL_STEPS, name="K"))


@style.styled
def plot(table):
    figure, [axes] = style.panels(1, height=3.6, width=6.8)
    for name, distances in table.items():
        axes.plot(distances, "o-", label=name, clip_on=False)
    style.log_scale(axes, "x")
    axes.set(
        xticks=LOCAL_STEPS, ylim=(0, None), xlabel="local steps K", ylabel="distance from centralised descent"
    )
    axes.set_title(f"Drift on the heart data after {ROUNDS} rounds, η = {STEP}")
    axes.legend()
    return figure


if __name__ == "__main__":
    command(__doc__, measure, plot, "heart-drift.png")
