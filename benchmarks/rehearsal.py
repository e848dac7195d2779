"""The time of a rehearsal on the heart data: the whole command, and one exchange over Flower.

python benchmarks/rehearsal.py DATA
"""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import fedkeel as fk
from fedkeel.tables.specify import specify
from fedkeel.tables.study import Study

FORMULA = "disease ~ age + sex + C(cp) + trestbps + thalach + exang + oldpeak"
ROUNDS = 20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    files = sorted(parser.parse_args().data.glob("heart/*.csv"))

    began = time.perf_counter()
    command = [sys.executable, "-m", "fedkeel", "fit", *files, "--formula", FORMULA, "--engine", "flower"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    print(f"fedkeel fit --engine flower, {len(files)} sites: {time.perf_counter() - began:.1f} s", flush=True)

    ends = []
    with fk.rehearse(files) as federation:
        difference = fk.fit(FORMULA, federation).params - fk.fit(FORMULA, files).params
        problem = specify(federation, Study.of(FORMULA)).problem()
        method = fk.Scaffold(step=0.1, local_steps=5)
        fk.run(problem, method, ROUNDS, eval_every=0, callback=lambda *_: ends.append(time.perf_counter()))
    seconds = np.diff(ends)
    print(
        f"one exchange of SCAFFOLD: median {statistics.median(seconds):.3f} s, longest {seconds.max():.3f} s"
    )
    print(f"largest difference from the fit in memory: {difference.abs().max():.1e}")


if __name__ == "__main__":
    main()
