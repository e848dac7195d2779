"""Made-up hospitals with unlike patients, for trying fedkeel without a download."""

from pathlib import Path

import numpy as np
import pandas as pd

from fedkeel.errors import InputError

FORMULA = "readmitted ~ age + sex + systolic + treatment"

# name: rows, mean age, share treated, and how far its log-odds lie from the others'
HOSPITALS = {
    "city": (620, 58, 0.6, -0.2),
    "coast": (340, 71, 0.5, 0.3),
    "valley": (180, 64, 0.2, 0.6),
    "island": (45, 77, 0.3, -0.4),
}


def write_hospitals(folder: Path, seed: int = 0) -> list[Path]:
    """Write one CSV file per hospital. A file that holds anything else is never replaced."""
    rng = np.random.default_rng(seed)
    texts = {
        folder / f"synthetic_{name}.csv": _hospital(rng, *traits).to_csv(index=False, lineterminator="\n")
        for name, traits in HOSPITALS.items()
    }
    for path, text in texts.items():
        if path.exists() and path.read_bytes() != text.encode():
            raise InputError(f"{path} has been changed, and the demo would replace it; give another --out")
    folder.mkdir(parents=True, exist_ok=True)
    for path, text in texts.items():
        path.write_bytes(text.encode())
    return list(texts)


def _hospital(
    rng: np.random.Generator, rows: int, mean_age: float, treated: float, shift: float
) -> pd.DataFrame:
    age = rng.normal(mean_age, 10, rows).clip(18, 99).round()
    male, drug = rng.random(rows) < 0.5, rng.random(rows) < treated
    systolic = rng.normal(105 + 0.45 * age, 16).round()
    log_odds = -0.9 + shift + 0.04 * (age - 65) + 0.3 * male + 0.015 * (systolic - 135) - 0.6 * drug
    return pd.DataFrame(
        {
            "age": age.astype(int),
            "sex": np.where(male, "male", "female"),
            "systolic": pd.array(np.where(rng.random(rows) < 0.03, np.nan, systolic), "Int64"),
            "treatment": np.where(drug, "drug", "control"),
            "readmitted": (rng.logistic(size=rows) < log_odds).astype(int),
        }
    )
