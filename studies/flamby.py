"""FLamby's two tabular tasks, on its own splits: python studies/flamby.py DATA

A penalty is chosen by leaving one site out of the training rows. The test rows are scored once per line.
FLamby: Ogier du Terrail et al., NeurIPS 2022.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from lifelines.utils import concordance_index
from sklearn.model_selection import train_test_split

import fedkeel as fk

PENALTIES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3)
HEART = "disease ~ age + sex + C(cp) + trestbps + chol + fbs + C(restecg) + thalach + exang + oldpeak"


def heart_split(data):
    train, test = {}, []
    for file in sorted((data / "heart").glob("*.csv")):
        rows = pd.read_csv(file).drop(columns=["slope", "ca", "thal"]).dropna()
        stratify = rows["disease"] if rows["disease"].value_counts().min() > 2 else None
        train[file.stem], held = train_test_split(
            rows, train_size=0.66, test_size=1 - 0.66, random_state=43, stratify=stratify
        )
        test.append(held)
    return train, pd.concat(test, ignore_index=True)


def chosen(formula, train, badness, **options):
    """The fit whose penalty predicts held-out training sites best."""
    fits = [fk.fit(formula, train, l2=l2, validate=True, **options) for l2 in PENALTIES]
    best = min(fits, key=lambda fit: badness(fit.validation.overall))
    return best, sum(fit.exchanges for fit in fits)


def show(task, fit, exchanges, score, published):
    print(
        f"{task:24} l2 {fit.l2:<6g} {score:.3f} (FLamby's best federated: {published}), {exchanges} exchanges"
    )


def heart(data):
    train, test = heart_split(data)
    print(f"Heart: {sum(map(len, train.values()))} training rows, {len(test)} test rows; accuracy")
    options = {"accept": ["chol", "trestbps"]}  # FLamby reads their zeros as values
    plain = fk.fit(HEART, train, **options)
    penalised = chosen(HEART, train, lambda scores: scores["brier"], **options)
    for task, (fit, exchanges) in {"  default": (plain, plain.exchanges), "  ridge": penalised}.items():
        show(task, fit, exchanges, np.mean((fit.predict(test) > 0.5) == test["disease"]), 0.779)


def breast_cancer(data):
    rows = pd.read_csv(data / "tcga_brca.csv")
    train, test = rows.query("split == 'train'"), rows.query("split == 'test'")
    print(f"TCGA-BRCA: {len(train)} training rows, {len(test)} test rows; C-index of the pooled test rows")
    for task, shared in {"  stratified by site": False, "  shared baseline": True}.items():
        formula = "Surv(T, E) ~ . - pid - split"
        fit, exchanges = chosen(
            formula, train, lambda scores: -scores["c_index"], site="site", shared_baseline=shared
        )
        show(task, fit, exchanges, concordance_index(test["T"], -fit.predict(test), test["E"]), 0.842)


if __name__ == "__main__":
    heart(Path(sys.argv[1]))
    breast_cancer(Path(sys.argv[1]))
