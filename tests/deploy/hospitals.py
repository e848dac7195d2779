"""Small synthetic tables, one file for each site."""

import numpy as np
import pandas as pd

FORMULA = "died ~ age + sex + C(ward)"


def table(rows, seed):
    rng = np.random.default_rng(seed)
    age, sex, ward = rng.normal(60 + seed, 10, rows).round(1), rng.integers(2, size=rows), np.arange(rows) % 3
    died = rng.random(rows) < 1 / (1 + np.exp(-(age - 60) / 10 - 0.5 * sex + 0.3 * ward))
    return pd.DataFrame(
        {
            "name": [f"patient {seed}-{row}" for row in range(rows)],
            "age": age,
            "sex": sex,
            "ward": np.array(["east", "south", "west"])[ward],
            "days": rng.exponential(30, rows).round(2),
            "died": died.astype(int),
        }
    )


def written(folder, **tables):
    paths = [folder / f"{name}.csv" for name in tables]
    for path, frame in zip(paths, tables.values(), strict=True):
        frame.to_csv(path, index=False)
    return paths
