"""Every method, feature and command, timed on a tiny input and on larger ones.

python -m benchmarks.tour [methods] [training] [models] [files] [sites] [wide] [commands]

Python calls are timed on their first use, compilation included. Commands are whole processes.
Each part yields its jobs by name, and prepares what they need outside the time.
"""

import contextlib
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyreadstat

import fedkeel as fk
from benchmarks import small_network
from benchmarks.scale import random_logistic
from fedkeel.cli.method_options import METHODS
from fedkeel.deploy.analyst.federation import open_federation
from fedkeel.deploy.rehearsal import local_sites
from fedkeel.privacy.limits import Limits

ROWS = (400, 50_000, 500_000)
SITES, COLUMNS = 8, 12
TERMS = " + ".join(f"x{j}" for j in range(COLUMNS)) + " + ward + arm"
ILL, SURVIVAL = f"ill ~ {TERMS}", f"Surv(days, ill) ~ {TERMS}"
TREATMENT = "arm ~ x0 + x1 + x2 + ward"
BOUNDS = {f"x{j}": (-4, 5) for j in range(COLUMNS)} | {
    "ward": list("abcde"),
    "arm": ["new", "old"],
    "ill": [0, 1],
}
PRIVACY = fk.Privacy(epsilon=3)
# getrusage would report the peak of this process too, from which the command is forked.
WITH_PEAK_MEMORY = """
from fedkeel.cli import main
status = main()
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
raise SystemExit(status)
"""
MODELS = {
    "gaussian": {"formula": f"weight ~ {TERMS}"},
    "binomial": {"formula": ILL},
    "poisson": {"formula": f"visits ~ {TERMS}", "family": "poisson"},
    "multinomial": {"formula": f"grade ~ {TERMS}", "family": "multinomial"},
    "cox": {"formula": SURVIVAL},
    "negative binomial": {"formula": f"visits ~ {TERMS}", "family": "negative_binomial"},
    "ordinal": {"formula": f"stage ~ {TERMS}", "family": "ordinal"},
    "firth": {"formula": ILL, "firth": True},
    "prepared rows": {
        "formula": "ill ~ poly(x0, 3) + pmin(x1, 1) + factor(stage) + ward * arm",
        "where": "x2 > -2 and ward != 'e'",
        "missing": {"x1": 0},
    },
    "mixed, gaussian": {"formula": f"weight ~ {TERMS} + (1 + x0 | hospital)"},
    "mixed, binomial": {"formula": f"{ILL} + (1 | hospital)"},
    "imputation": {"formula": f"{ILL} + marker", "impute": 5},
    "effect": {"formula": ILL, "effect": "arm"},
    "propensity": {"formula": "ill ~ arm", "propensity": TREATMENT},
    "curves and risks": {"formula": SURVIVAL, "curves": [100, 300], "curves_by": "arm", "risk_at": [100]},
    "delayed entry": {"formula": f"Surv(entry, days, ill) ~ {TERMS}", "test_hazards": True},
    "validation": {"formula": ILL, "validate": True, "by_site": True},
    "private": {"formula": ILL, "privacy": PRIVACY, "bounds": BOUNDS},
}


def table(rows):
    rng = np.random.default_rng(rows)
    site = rng.integers(SITES, size=rows)
    x = rng.normal(site[:, None] / 8, 1, (rows, COLUMNS)).round(3)
    risk = x[:, 0] / 2 - x[:, 1] / 3
    stage = np.digitize(risk + rng.logistic(size=rows), [-1, 1])
    days = rng.exponential(300 * np.exp(-risk)).round() + 1
    return pd.DataFrame(x, columns=[f"x{j}" for j in range(COLUMNS)]).assign(
        hospital=site,
        ward=rng.choice(list("abcde"), rows),
        weight=(risk + rng.normal(size=rows)).round(3),
        ill=(rng.logistic(size=rows) < risk + np.sin(site) / 2).astype(int),
        visits=rng.poisson(np.exp(risk) * rng.gamma(4, 1 / 4, rows)),
        stage=stage,
        grade=np.array(["low", "middle", "high"])[stage],
        days=days,
        entry=np.floor(days * rng.random(rows) / 2),
        arm=np.where(rng.logistic(size=rows) < x[:, 2] / 2, "new", "old"),
        marker=np.where(rng.random(rows) < 0.2, np.nan, (risk + rng.normal(size=rows)).round(3)),
    )


def logistic(rows):
    return random_logistic(np.random.default_rng(0).multinomial(rows - SITES, np.arange(1, 9) / 36) + 1)


@contextlib.contextmanager
def secure(frames):
    """Sites that run the real protocol, with its guards and secure sums, all in this process."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"site{number}.csv") for number in range(len(frames))]
        for frame, path in zip(frames, paths, strict=True):
            frame.to_csv(path, index=False)

        def at_sites(call, **keywords):  # new ones each time, whose guards remember nothing
            with local_sites(
                paths, {"limits": Limits(own_figures="validate" in keywords)}, None, False
            ) as transport:
                return call(data=open_federation(transport, 3600, (), None), **keywords)

        yield at_sites


def methods(rows):
    """Seconds for 20 rounds with the loss, and for verdicts, by rows."""
    problem = logistic(rows)
    for name, kind in METHODS.items():
        fields = getattr(fk, kind).__dataclass_fields__
        usual = {"step": 0.1, "local_steps": 10, "mu": 0.1} if "step" in fields else {}
        if name != "private":
            method = getattr(fk, kind)(**{key: value for key, value in usual.items() if key in fields})
            yield name, partial(fk.run, problem, method, 20)
    scaffold = partial(fk.Scaffold, step=0.1, local_steps=10, controls="lagged")
    yield "fk.stability", partial(fk.stability, problem, scaffold())
    yield "fk.stability, sampled", partial(fk.stability, problem, scaffold(), clients_per_round=3)
    yield "fk.stability, batches", partial(fk.stability, problem, scaffold(batch_size=8), dropout=0.2)
    yield "fk.stability_map", partial(fk.stability_map, problem, scaffold())


def training(rows):
    """Seconds for 20 rounds of a small network with the loss, by rows."""
    problem, fedavg = small_network.build([rows]), partial(fk.FedAvg, step=0.1, local_steps=10, batch_size=16)
    run = partial(fk.run, problem, rounds=20)
    yield "plain", partial(run, fedavg())
    yield "local AdamW", partial(run, fedavg(step=0.01, local_optimizer="adamw"))
    yield "dropout", partial(run, fedavg(), dropout=0.2)
    yield "low rank", partial(run, fedavg(), compression=fk.LowRank(rank=4, bits=8))
    yield "8 bits", partial(run, fedavg(), compression=fk.Quantize(bits=8))
    yield "private", partial(run, privacy=PRIVACY)
    problem.keep_personal(["head"])
    yield "personal head, fine-tuned", partial(run, fedavg(), fine_tune=10)


def models(rows):
    """Seconds for fk.fit and what is built on it, by rows."""
    frame = table(rows)
    given = {"data": frame, "site": "hospital"}
    for name, keywords in MODELS.items():
        yield name, partial(fk.fit, **given, **keywords)
    fit = fk.fit(ILL, **given)
    yield "fit.contrast, fit.wald", lambda: (fit.contrast({"x0": 1}, {"x0": 0}), fit.wald())
    yield "fit.validate", partial(fit.validate, frame, site="hospital")
    yield "fk.describe", partial(fk.describe, **given, by="arm")
    yield "fk.describe, private", partial(fk.describe, **given, by="arm", privacy=PRIVACY, bounds=BOUNDS)


def files(rows):
    """Seconds to read a file and fit one term, by rows."""
    frame = table(rows)[["hospital", "ill", "ward", "x0", "x1", "x2"]]
    writers = {
        "csv": partial(frame.to_csv, index=False),
        "tsv.gz": partial(
            frame.to_csv,
            index=False,
            sep="\t",
            decimal=",",
            compression={"method": "gzip", "compresslevel": 1},
        ),
        "parquet": frame.to_parquet,
        "dta": partial(frame.to_stata, write_index=False),
        "sav": partial(pyreadstat.write_sav, frame),
        "xpt": partial(pyreadstat.write_xport, frame),
    }
    if rows <= 50_000:  # writing a workbook is slow
        writers["xlsx"] = partial(frame.to_excel, index=False)
    with tempfile.TemporaryDirectory() as folder:
        for suffix, write in writers.items():
            write(path := f"{folder}/table.{suffix}")
            yield suffix, partial(fk.fit, "ill ~ x0", path, site="hospital")


def sites(rows):
    """Seconds at four guarded sites in secure sums, from reading their files, by rows."""
    frame = table(rows)
    with secure([part for _, part in frame.groupby(frame.hospital % 4)]) as at_sites:
        for name, keywords in MODELS.items():
            if name not in ("gaussian", "poisson", "multinomial", "cox"):
                yield name, partial(at_sites, fk.fit, **keywords)
        yield "fk.describe", partial(at_sites, fk.describe, by="arm")


def wide(columns):
    """Seconds to describe 300 rows at three sites, by columns. Half hold numbers, and half levels."""
    rng = np.random.default_rng(0)
    values = np.hstack(
        [rng.normal(size=(300, columns // 2)).round(3), rng.integers(2, size=(300, columns // 2))]
    )
    frames = [pd.DataFrame(part).add_prefix("x") for part in np.split(values, 3)]
    yield "on tables", lambda: str(fk.describe(frames))
    with secure(frames) as at_sites:
        yield "in secure sums", lambda: str(at_sites(fk.describe))


def commands(rows):
    """Seconds, and the peak memory in MB, by rows."""

    def command(*arguments):
        python = [sys.executable, "-c", WITH_PEAK_MEMORY]
        done = subprocess.run([*python, *arguments], cwd=folder, capture_output=True, text=True, check=True)
        return Megabytes(int(done.stdout.split()[-1]) / 1024)

    with tempfile.TemporaryDirectory() as folder:
        table(rows).to_csv(file := Path(folder) / "table.csv", index=False)
        Path(folder, str(rows)).touch()
        data = [file, "--site", "hospital"]
        model = [*data, "--formula", ILL]
        scaffold = ["--method", "scaffold", "--step", "0.5", "--local-steps", "5"]
        fedavg = ["--method", "fedavg", "--step", "0.1", "--local-steps", "10", "--batch-size", "16"]
        bounds = [
            f"--bounds={name}={(':' if type(v) is tuple else ',').join(map(str, v))}"
            for name, v in BOUNDS.items()
        ]
        train = [
            "train",
            f"{Path(__file__).with_name('small_network.py')}:build",
            str(rows),
            "--rounds",
            "20",
        ]
        for name, arguments in {
            "describe": ["describe", *data],
            "fit": ["fit", *model],
            "fit --out": ["fit", *model, "--out", "model"],
            "fit --validate": ["fit", *model, "--validate"],
            "fit, SCAFFOLD, --checkpoint": ["fit", *model, *scaffold, "--checkpoint", "saves"],
            "fit, mixed": ["fit", *data, "--formula", MODELS["mixed, binomial"]["formula"]],
            "fit --impute 5": ["fit", *data, "--formula", f"{ILL} + marker", "--impute", "5"],
            "fit --propensity": ["fit", *data, "--formula", "ill ~ arm", "--propensity", TREATMENT],
            "fit --curves": ["fit", *data, "--formula", SURVIVAL, "--curves", "100", "--curves-by", "arm"],
            "fit --epsilon": ["fit", *model, "--epsilon", "3", *bounds],
            "predict": ["predict", "model", file, "--out", "predictions.csv"],
            "validate": ["validate", "model", *data],
            "contrast": ["contrast", "model", "x0=1", "x0=0"],
            "stability, sampled": ["stability", *model, *scaffold, "--clients-per-round", "3"],
            "stability --out": ["stability", *model, *scaffold, "--out", "verdict"],
            "train, compressed, personal": [
                *train,
                *fedavg,
                "--compression",
                "lowrank",
                "--personal",
                "head",
            ],
            "train --epsilon": [*train, "--epsilon", "3"],
            "compare": ["compare", *model, "--rounds", "20", "--out", "comparison"],
        }.items():
            yield name, partial(command, *arguments)


class Megabytes(float):
    pass


def timed(job):
    began, result = time.perf_counter(), job()
    seconds = time.perf_counter() - began
    return f"{seconds:.1f} s, {result:.0f} MB" if isinstance(result, Megabytes) else round(seconds, 2)


SIZES = {
    methods: ROWS[::2],
    training: ROWS[:2],
    models: ROWS,
    files: ROWS,
    sites: (2_000, 50_000),
    wide: (1_000, 10_000),
    commands: ROWS[::2],
}


def main(*names):
    for part, sizes in SIZES.items():
        if not names or part.__name__ in names:
            columns = {f"{size:,}": {name: timed(job) for name, job in part(size)} for size in sizes}
            print(part.__doc__, pd.DataFrame(columns).to_string(na_rep=""), sep="\n", end="\n\n", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
