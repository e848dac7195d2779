"""Random sequences of requests to three sites that hold lone patients. Does any expose one?

    python -m studies.leak_search [SEQUENCES] [--forgetful]

What was released is rebuilt here from the table with NumPy, and no code of the guard's judges it.
"""

import contextlib
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pandas as pd

import fedkeel as fk
from fedkeel.deploy.analyst.federation import open_federation
from fedkeel.deploy.rehearsal import local_sites

LEAK = 0.99
SITES = ("a", "b", "c")


def levels(*columns):
    return lambda rows: pd.get_dummies(rows[list(columns)].astype(str).sum(axis=1))


# Each term, with the columns that it reads and its values.
TERMS = {
    "age": ("age", lambda rows: rows.age),
    "I(age < 70)": ("age", lambda rows: rows.age < 70),
    "I(age <= 70)": ("age", lambda rows: rows.age <= 70),
    "I(age > 60)": ("age", lambda rows: rows.age > 60),
    "I(age ** 2)": ("age", lambda rows: rows.age**2),
    "minimum(age, 90)": ("age", lambda rows: rows.age.clip(upper=90)),
    "sex": ("sex", levels("sex")),
    "ward": ("ward", levels("ward")),
    "sex * ward": ("sex ward", levels("sex", "ward")),
    "I((sex == 'F') * sbp)": ("sex sbp", lambda rows: (rows.sex == "F") * rows.sbp),
    "I((ward == 'ICU') * sbp)": ("ward sbp", lambda rows: (rows.ward == "ICU") * rows.sbp),
    "sbp": ("sbp", lambda rows: rows.sbp),
    "psa": ("psa", lambda rows: rows.psa),
    "crp": ("crp", lambda rows: rows.crp),
}
FILTERS = [None] * 7 + [
    "age < 70",
    "age <= 70",
    "age < 100",
    "age > 55",
    "sex == 'F'",
    "ward != 'ICU'",
    "psa > 0",
]


def patients(rng, count=150):
    """Among them is one aged 70, one aged 101, one woman in intensive care, and one without `psa`."""
    table = pd.DataFrame(
        {
            "site": rng.choice(SITES, count, p=[0.6, 0.36, 0.04]),
            "age": rng.choice([age for age in range(40, 86) if age != 70], count),
            "sex": rng.choice(["F", "M"], count),
            "ward": rng.choice(["east", "west"], count),
            "sbp": rng.normal(135, 18, count).round(1),
            "chol": rng.normal(220, 15, count).round(1),
            "psa": rng.gamma(3, 1, count).round(2) + 0.1,
            "crp": np.where(rng.random(count) < 0.15, np.nan, rng.gamma(4, 2, count).round(2)),
            "died": rng.integers(0, 2, count),
        }
    )
    table.loc[:2, "site"] = SITES
    table.loc[10:24, ["ward", "sex"]] = ["ICU", "M"]
    aged, oldest, woman, untested = rng.choice(np.arange(25, count - 1), 4)
    table.loc[[aged, oldest], "age"] = [70, 101]
    table.loc[woman, ["ward", "sex"]] = ["ICU", "F"]
    table.loc[untested, "psa"] = np.nan
    return table


class Released:
    """The columns of all fits together, and for each variable those against which it has been summed."""

    def __init__(self, table):
        self.table, self.common, self.of = table, [], defaultdict(list)

    def column(self, rows, values):
        values = np.asarray(values, float).reshape(len(rows), -1)
        whole = np.zeros((len(self.table), values.shape[1]))
        whole[rows.index] = values
        return whole

    def leverage(self):
        found = [0.0]
        for columns in filter(None, [self.common, *self.of.values()]):
            matrix = np.hstack(columns)
            vectors, values, _ = np.linalg.svd(matrix / np.abs(matrix).max(axis=0).clip(1e-9), False)
            found.append((vectors[:, values > 1e-10 * values[0]] ** 2).sum(axis=1).max())
        return max(found)


def fitted(rng, federation, rows, released, where):
    terms, outcome = (
        list(rng.choice(list(TERMS), rng.integers(1, 4), replace=False)),
        rng.choice(["chol", "died"]),
    )
    options = {"accept": ["withheld-rows"] * rng.integers(2), "where": where}
    if "age" in terms and where is None and rng.random() < 0.3:
        options["missing"], rows = {"age": 101}, rows[rows.age != 101]
    fit = fk.fit(f"{outcome} ~ {' + '.join(terms)}", federation, family="gaussian", **options)
    used = []
    for name, site in federation.session.transport.nodes.items():  # only the sites know whom they withheld
        positions = fit.design.used_rows(site.data.sources[name].node).positions
        used += released.table.index[released.table.site == name][positions].tolist()
    assert len(used) == fit.rows
    rows = rows.loc[used]
    values = [np.ones(len(rows)), rows[outcome], *(TERMS[term][1](rows) for term in terms)]
    columns = [released.column(rows, each) for each in values]
    released.common += columns
    for variable in {outcome, *" ".join(TERMS[term][0] for term in terms).split()}:
        released.of[variable] += columns


def described(rng, federation, rows, released, where):
    by, variables = rng.choice(["sex", "ward", "died"]), rng.choice(["chol", "sbp", "psa"], 2, replace=False)
    numbers = fk.describe(federation, variables=list(variables), by=by, where=where).numbers
    sizes = numbers.query("kind == 'rows'").set_index("group")["count"]
    named = rows[rows[by].astype(str).isin(sizes.index)]
    rows = rows if sizes["Overall"] == len(rows) else named  # the table may leave out a group of a few
    if sizes.notna().all():
        released.of[by].append(released.column(rows, np.ones(len(rows))))
    for cell in numbers.dropna(subset="mean").itertuples():
        group = rows[rows[by].astype(str) == str(cell.group)]
        group = (group if len(group) else rows).dropna(subset=cell.variable)
        assert np.isnan(cell.count) or cell.count == len(group)
        released.of[cell.variable].append(released.column(group, np.ones(len(group))))


def sequence(seed, forgetful=False):
    """The greatest leverage after a few random requests, and how many of them were answered and refused."""
    rng, counts = np.random.default_rng(seed), Counter()
    table = patients(rng)
    present, released = table.iloc[:-1], Released(table)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        files = [Path(folder, f"{site}.csv") for site in SITES]
        for step in range(rng.integers(3, 6)):
            if step == 0 or rng.random() < 0.15:  # the sites start again, and a file may have gained a row
                present = table if step and rng.random() < 0.7 else present
                for file in files:
                    present[present.site == file.stem].drop(columns="site").to_csv(file, index=False)
                transport = stack.enter_context(local_sites(files, {}, Path(folder, "sites"), flower=False))
                federation = open_federation(transport, 60, (), None)
            if forgetful:
                for site in transport.nodes.values():
                    site.make_guard.args[0].releases.clear()
            where = rng.choice(FILTERS)
            rows = present.query(where) if where else present
            try:
                (fitted if rng.random() < 0.75 else described)(rng, federation, rows, released, where)
                counts["answered"] += 1
            except fk.InputError:
                counts["refused"] += 1
    return released.leverage(), counts


if __name__ == "__main__":
    count = int(next((word for word in sys.argv[1:] if word.isdigit()), 2000))
    leverages, counts = zip(
        *(sequence(seed, "--forgetful" in sys.argv) for seed in range(count)), strict=True
    )
    leaks = np.flatnonzero(np.array(leverages) > LEAK)
    print(f"{count} sequences, {dict(sum(counts, Counter()))}; greatest leverage {max(leverages):.3f}")
    print(f"{len(leaks)} leak, the first with the seeds {leaks[:10].tolist()}")
