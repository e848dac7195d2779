"""A grid of 64 settings on the heart data: `fk.compare` beside one `fk.run` after another.

python -m benchmarks.sweep DATA/heart
"""

import sys
import time

import numpy as np

import fedkeel as fk
from studies.heart import hospitals

ROUNDS = 200

if __name__ == "__main__":
    problem = fk.glm(hospitals(sys.argv[1]))
    grid = fk.grid(fk.Scaffold, step=np.geomspace(0.01, 0.5, 16), local_steps=[1, 4, 16, 32])
    ways = {
        "fk.compare": lambda: fk.compare(problem, grid, ROUNDS, baselines=False, progress=False),
        "fk.run in a loop": lambda: [
            fk.run(problem, method, ROUNDS, progress=False).history for method in grid
        ],
    }
    for name, way in ways.items():
        for which in ("first", "again"):
            began = time.perf_counter()
            way()
            print(f"{name}, {which}: {time.perf_counter() - began:.2f} s", flush=True)
