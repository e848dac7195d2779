"""Kill runs with SIGKILL at random moments, resume them, and compare their bits with an unbroken run's.

python studies/kills.py [RUNS]
"""

import multiprocessing
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import fedkeel as fk

ROUNDS = 80


def run(seed, folder):
    rng = np.random.default_rng(0)
    problem = fk.glm([(rng.normal(size=(n, 2000)), rng.integers(2, size=n)) for n in (9, 20, 14, 3, 40)])
    settings = {"step": 0.001, "local_steps": 3, "batch_size": 4}
    method = fk.Scaffold(**settings) if seed % 2 else fk.FedAdam(**settings, server_step=0.001)
    saving = {"checkpoint": folder, "checkpoint_every": 1} if folder else {}
    return fk.run(problem, method, ROUNDS, clients_per_round=3, seed=seed, stop_early=False, **saving)


def main(runs=50):
    rng, resumed_at, same = np.random.default_rng(1), [], 0
    for seed in range(runs):
        with tempfile.TemporaryDirectory() as folder:
            victim = multiprocessing.get_context("spawn").Process(target=run, args=(seed, folder))
            victim.start()
            # Saving takes most of each round, so most kills land inside a save.
            target = f"round-{rng.integers(1, ROUNDS - 10):010d}"
            while victim.is_alive() and not any(p.name >= target for p in Path(folder).iterdir()):
                time.sleep(0.002)
            time.sleep(rng.uniform(0, 0.01))
            victim.kill()
            victim.join()
            resumed, unbroken = run(seed, folder), run(seed, None)
        resumed_at.append(resumed.resumed_from)
        same += resumed.params.tobytes() == unbroken.params.tobytes() and resumed.history.equals(
            unbroken.history
        )
    print(f"{same} of {runs} resumed to the same bits, from rounds {min(resumed_at)} to {max(resumed_at)}")
    return same != runs


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
