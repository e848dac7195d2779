"""The four hospitals of the UCI heart disease data, as the problem that the studies share."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

HOSPITALS = ("cleveland", "hungary", "switzerland", "va")
COLUMNS = ["age", "sex", "cp", "thalach", "exang", "oldpeak"]


def hospitals(folder):
    """Each hospital's complete rows of COLUMNS, with `cp` as a category, standardised over all hospitals."""
    tables = {name: pd.read_csv(Path(folder) / f"{name}.csv") for name in HOSPITALS}
    rows = pd.concat(tables)[[*COLUMNS, "disease"]].dropna()
    design = pd.get_dummies(rows[COLUMNS], columns=["cp"], drop_first=True, dtype=float)
    design = ((design - design.mean()) / design.std(ddof=0)).assign(intercept=1.0)
    return {name: (design.loc[name].to_numpy(), rows["disease"][name].to_numpy()) for name in HOSPITALS}


def shuffled(clients, seed=0):
    """The same rows dealt at random into sites of the same sizes."""
    design, outcome = map(np.concatenate, zip(*clients.values(), strict=True))
    order = np.random.default_rng(seed).permutation(len(outcome))
    ends = np.cumsum([len(own) for _, own in clients.values()])
    return [(design[part], outcome[part]) for part in np.split(order, ends[:-1])]


def command(description, measure, plot, picture):
    """Run a study from the command line: print its table and save its plot."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "data", type=Path, help="a folder with " + ", ".join(f"{name}.csv" for name in HOSPITALS)
    )
    parser.add_argument("--out", type=Path, default=Path("docs/images"))
    arguments = parser.parse_args()
    table = measure(hospitals(arguments.data))
    print(table.to_string(float_format="{:.4g}".format))
    arguments.out.mkdir(parents=True, exist_ok=True)
    plot(table).savefig(arguments.out / picture, dpi=90)
