"""The runs of a comparison as tables, and each method's best at equal budgets."""

from __future__ import annotations

from fractions import Fraction
from functools import cached_property

import numpy as np
import pandas as pd

from fedkeel.analysis.compare.goal import Goal, score_columns
from fedkeel.analysis.compare.sweep import Finished
from fedkeel.analysis.compare.trials import CENTRALISED, Trial
from fedkeel.errors import InputError
from fedkeel.exchange.ledger import Ledger
from fedkeel.methods.base import Method
from fedkeel.values import check_number, fields, is_number

MEASURES = ("exchanges", "gradient_evaluations", "bytes")
SETTING = ["method", "setting"]
OWN_COLUMNS = [*SETTING, "seed", "run", "status", "rounds", "message", "bytes"]
"""A method's field or a callback's value with one of these names gets a trailing underscore."""


class Standings:
    """The runs of several methods on one problem.

    Attributes:
        table: one row per run, diverged ones included: its settings, ending, last scores and bill.
        history: one row per run and round. `run` is the index of `table`; `bytes` is up plus down.
        alone: the pooled loss and held-out scores of each site's own model; None without baselines.
        goal: the column that is tuned on, and the one that is reported.
        reused: how many runs came from the checkpoint.
    """

    alone: pd.DataFrame | None = None

    def __init__(
        self, trials: list[Trial], runs: list[Finished], goal: Goal, precision: float, reused: int
    ) -> None:
        self.goal, self.precision, self.reused = goal, precision, reused
        self.methods = {(trial.name, trial.setting): trial.method for trial in trials}
        who = pd.DataFrame([(t.name, t.setting, t.seed) for t in trials], columns=[*SETTING, "seed"])
        history = pd.concat([pd.DataFrame(run.history) for run in runs], keys=who.index, names=["run"])
        history = history.rename(columns={name: f"{name}_" for name in OWN_COLUMNS})
        history = history.reset_index("run").reset_index(drop=True)
        history = pd.concat([who.take(history["run"]).reset_index(drop=True), history], axis=1)
        self.history = history.assign(bytes=history["bytes_up"] + history["bytes_down"])
        self.scores = list(dict.fromkeys([*score_columns(history), goal.tuned_on]))

        last = self.history.groupby("run").tail(1).set_index("run").rename(columns={"round": "rounds"})
        self.table = pd.concat([who, _settings([trial.method for trial in trials])], axis=1)
        self.table["status"] = [run.status for run in runs]
        for name in ["rounds", *self.scores, *Ledger._fields, "bytes"]:
            self.table[name] = last[name]
        self.table["message"] = [run.message for run in runs]
        self.table.index.name = "run"

    @cached_property
    def budgets(self) -> dict[str, int]:
        """In each measure, the most that every run was allowed: one that ended by itself needed no more."""
        cut_off = self.table[self.table["status"] == "budget"]
        return {
            name: int(cut_off[name].min() if len(cut_off) else self.table[name].max()) for name in MEASURES
        }

    def at(self, *, tuned: bool = True, **budget: float) -> pd.DataFrame:
        """Each method's best setting within one budget, the best method first; or with `tuned=False`, all.

        The budget is `exchanges=`, `gradient_evaluations=` or `bytes=`. Scores are those of the last look
        within it, as mean and standard deviation (`_sd`) over all seeds. A setting that diverged with any
        seed, even later, ranks below all that did not. `difference` is in the reported score from the
        first row's, paired by seed. `spent` is what it took to get there, and decides between equal scores.
        """
        if len(budget) != 1 or not budget.keys() <= set(MEASURES):
            raise InputError(f"give one budget: {', '.join(f'{name}=' for name in MEASURES)}")
        [(measure, amount)] = budget.items()
        check_number(measure, amount, zero=True)
        seen = self.history[(self.history[measure] <= amount) & self.history["loss"].notna()]
        runs = seen.groupby("run").tail(1).set_index("run")
        runs["diverged"] = self.table["status"] == "diverged"
        runs["settled"] = self._settled(seen, measure)

        settings = runs.groupby(SETTING, sort=False)
        table = settings.agg(seeds=("seed", "size"), diverged=("diverged", "sum"), spent=("settled", "mean"))
        for name in self.scores:
            table[name] = settings[name].mean().where(settings[name].count() == table["seeds"])
            table[f"{name}_sd"] = settings[name].std()
        table = table.iloc[self._ranking(table)]
        if tuned:
            table = table.groupby("method", sort=False).head(1)
        by_seed = runs.pivot(index=SETTING, columns="seed", values=self.goal.reported).loc[table.index]
        if CENTRALISED in by_seed.index:  # it draws no batches, so its one run stands for every seed
            by_seed.loc[[CENTRALISED]] = by_seed.loc[[CENTRALISED]].ffill(axis=1).bfill(axis=1)
        differences = by_seed - by_seed.iloc[0]
        differences = differences.mask(differences.abs() < self.precision * by_seed.iloc[0].abs(), 0)
        with np.errstate(all="ignore"):
            table["difference"] = differences.mean(axis=1, skipna=False)
            table["difference_sd"] = differences.std(axis=1, skipna=False)
        return table.reset_index()

    def _settled(self, seen: pd.DataFrame, measure: str) -> pd.Series:
        """What each run had spent when its score stopped changing, but for rounding."""
        scores = seen[self.goal.tuned_on]
        last = scores.groupby(seen["run"]).transform("last")
        steady = _from_then_on((scores - last).abs() <= self.precision * last.abs(), seen["run"])
        return seen[steady].groupby("run")[measure].first()

    def _ranking(self, table: pd.DataFrame) -> np.ndarray:
        """Among scores that are equal but for rounding, the one that got there sooner comes first."""
        scores = self.goal.sign * table[self.goal.tuned_on].fillna(self.goal.sign * np.inf).to_numpy()
        ordered = np.sort(scores)
        with np.errstate(invalid="ignore"):
            apart = ~(np.diff(ordered) <= self.precision * np.abs(ordered[:-1]))
        levels = np.concatenate([[0], apart.cumsum()])[np.searchsorted(ordered, scores)]
        return np.lexsort((table["spent"].to_numpy(), levels, table["diverged"].to_numpy() > 0))

    @cached_property
    def summary(self) -> pd.DataFrame:
        """`at` each of `budgets`, in one table."""
        parts = {
            (name, amount): self.at(tuned=True, **{name: amount}) for name, amount in self.budgets.items()
        }
        return (
            pd.concat(parts, names=["equal", "budget"])
            .reset_index(["equal", "budget"])
            .reset_index(drop=True)
        )

    @property
    def best(self) -> dict[str, Method]:
        """Each method's best setting at equal exchanges, the best first, ready for `fk.run`."""
        rows = self.summary[self.summary["equal"] == "exchanges"]
        return {name: self.methods[name, setting] for name, setting in rows[SETTING].to_numpy()}

    def to_reach(self, target: float, measure: str = "exchanges") -> pd.DataFrame:
        """Each method's cheapest setting that brings the tuned score to `target` and keeps it there.

        The bill is the mean over seeds. It is NaN where no setting does so with every seed.
        """
        if measure not in MEASURES:
            raise InputError(f"measure must be one of {', '.join(MEASURES)}, not {measure!r}")
        seen = self.history[self.history["loss"].notna()]
        there = self.goal.sign * (seen[self.goal.tuned_on] - target) <= 0
        stays = _from_then_on(there, seen["run"])
        costs = ["round", *MEASURES]
        first = seen[stays].groupby("run")[costs].first().reindex(self.table.index)
        first = first.where(self.table["status"] != "diverged", axis=0).join(self.table[SETTING])
        table = first.groupby(SETTING, sort=False)[costs].agg(lambda column: column.mean(skipna=False))
        table = table.sort_values(measure, kind="stable").groupby("method", sort=False).head(1).reset_index()
        table["setting"] = table["setting"].where(table[measure].notna(), "")
        return table.rename(columns={"round": "rounds"})


def _settings(methods: list[Method]) -> pd.DataFrame:
    """The numbers and choices that some method was given, a column each."""
    plain = [
        {
            f: value
            for f in fields(method)
            if is_number(value := getattr(method, f.name)) or isinstance(value, str)
        }
        for method in methods
    ]
    given = {field.name for values in plain for field, value in values.items() if value != field.default}
    lines = [
        {field.name: value for field, value in values.items() if field.name in given} for values in plain
    ]
    table = pd.DataFrame(lines).rename(columns={name: f"{name}_" for name in [*OWN_COLUMNS, "loss"]})
    return table.map(lambda value: float(value) if isinstance(value, Fraction) else value)


def _from_then_on(holds: pd.Series, runs: pd.Series) -> pd.Series:
    """Whether something holds at a look and at all later ones of its run."""
    return holds[::-1].groupby(runs).cummin()[::-1]
