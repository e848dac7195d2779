"""Do the guards let ordinary studies through? Each site runs the real protocol, in this process.

python -m studies.ordinary_requests DATA [TABLE ...]
"""

import contextlib
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import fedkeel as fk
from fedkeel.deploy.analyst.federation import open_federation
from fedkeel.deploy.rehearsal import local_sites
from fedkeel.errors import Refused

STROKE = "RXASP + AGE + SEX + RSBP + RCONSC"
FOLLOWED = "OCCODE in [1, 2, 3, 4]"
EXERCISE = "age + sex + C(cp) + trestbps + thalach + exang + oldpeak"
SEVERITY = "age + motor_score + pupil"

# The file, its column of sites, the outcome, and the terms and filter of each request in the order asked.
TABLES = {
    "heart": ("heart", None, "disease", [
        ("age + sex", None),
        ("age + sex + C(cp)", None),
        (EXERCISE, None),
        (EXERCISE, "age >= 40"),
        ("age + sex * C(cp)", None),
        ("age + sex + C(cp) + thalach + exang + oldpeak", None),
        ("age + sex + C(cp) + thalach", None),
    ]),
    "ist": ("ist.csv.gz", "COUNTRY", "ID14", [
        ("RXASP", None),
        (STROKE, None),
        (STROKE, FOLLOWED),
        ("RXASP * RCONSC + AGE", FOLLOWED),
        (f"{STROKE} + STYPE + RATRIAL", FOLLOWED),
        ("RXASP + AGE", f"{FOLLOWED} and AGE >= 80"),
    ]),
    "lung": ("lung.csv", "inst", "Surv(time, status == 2)", [
        (f"age + sex{more}", None)
        for more in ("", " + wt.loss", " + meal.cal", " + ph.karno", " + pat.karno")
    ]),
    "tbi": ("tbi.csv", "name", "mort", [
        ("age", None),
        (SEVERITY, None),
        (f"{SEVERITY} + ct + hypox + hypots + tsah + edh", None),
        ("age + motor_score * pupil", "type == 'RCT'"),
    ]),
    "gusto": ("gusto.csv.gz", "regl", "day30", [
        ("tx", None),
        ("tx + age + Killip + sysbp + pulse + miloc + pmi", None),
        ("tx * sex + age + Killip", "age >= 75"),
    ]),
    "burn1000": ("burn1000.csv", "facility", "death", [
        ("inh_inj", None),
        ("age + gender + race + tbsa + inh_inj + flame", None),
        ("age + tbsa + inh_inj * flame", "age >= 18"),
    ]),
    "medpar": ("medpar.csv", "provnum", "died", [
        ("hmo", None),
        ("hmo + white + C(type)", None),
        ("hmo + white + C(type) + age80", None),
    ]),
    "ist-466": ("ist.csv.gz", "HOSPNUM", "ID14", [("RXASP", None), (STROKE, None)]),
}  # fmt: skip


@contextlib.contextmanager
def hospitals(path, column):
    """The files of a table's hospitals, and their federation in this process, at default guards."""
    with tempfile.TemporaryDirectory() as folder:
        if column is None:
            files = sorted(path.glob("*.csv"))
        else:
            table = pd.read_csv(path, dtype=str, keep_default_na=False)
            files = []
            for name, rows in table[table[column] != ""].groupby(column):
                files.append(Path(folder, f"{name}.csv"))
                rows.to_csv(files[-1], index=False)
        with (
            local_sites(files, {}, None, flower=False) as transport,
            open_federation(transport, 600, (), None) as federation,
        ):
            yield files, federation


def outcomes(data, name):
    """For each request, the rows withheld from it, and its distance from the pooled fit in SEs."""
    file, column, outcome, requests = TABLES[name]
    with hospitals(data / file, column) as (files, federation):
        for terms, where in requests:
            formula = f"{outcome} ~ {terms}"
            try:
                fit = fk.fit(formula, federation, where=where)
            except Refused:
                fit = fk.fit(formula, federation, where=where, accept=["withheld-rows"])
            pooled = fk.fit(formula, files, where=where)
            yield formula, where, fit.rows_withheld, np.abs((fit.params - pooled.params) / pooled.bse).max()


if __name__ == "__main__":
    for name in sys.argv[2:] or TABLES:
        for formula, where, withheld, distance in outcomes(Path(sys.argv[1]), name):
            print(
                f"{name:9}{withheld:3} withheld, {distance:7.1e} SE off: {formula}",
                f"[{where}]" * bool(where),
            )
