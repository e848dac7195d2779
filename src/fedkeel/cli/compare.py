"""`fedkeel compare`."""

import dataclasses
import itertools
import json as json_text
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

import fedkeel
from fedkeel.cli.method_options import MethodOptions, flag, method_class
from fedkeel.cli.table_options import TableOptions
from fedkeel.errors import InputError

if TYPE_CHECKING:
    from fedkeel.comparing.comparison import Comparison
    from fedkeel.methods.base import Method

DEFAULTS: dict[str, list[Any]] = {"local_steps": [1, 4, 16], "controls": ["path", "lagged"], "mu": [0.1]}
KINDS = {"step": float, "local_steps": int, "controls": str, "mu": float, "batch_size": int}


@Parameter(name="*", group="Grid (values with commas between them)", negative="", show_default=False)
@dataclass(frozen=True, kw_only=True)
class GridOptions:
    method: Annotated[tuple[str, ...], Parameter(name=["--method", "--methods"])] = ()
    """Names as in fedkeel fit; by default fedavg,fedprox,scaffold,lbfgs,auto,newton."""
    step: tuple[str, ...] = ()
    """On standardised columns; by default five, from 0.1 to 3.5 over the pooled curvature at the start."""
    local_steps: tuple[str, ...] = ()
    """By default 1,4,16."""
    controls: tuple[str, ...] = ()
    """Of path, lagged and fresh; by default path,lagged."""
    mu: tuple[str, ...] = ()
    """The weight of FedProx's proximal term; by default 0.1."""
    batch_size: tuple[str, ...] = ()
    """Rows per local step; exact gradients by default."""

    def values(self, name: str) -> list[Any]:
        texts = [text.strip() for given in getattr(self, name) for text in given.split(",")]
        try:
            return list(map(KINDS.get(name, str), texts))
        except ValueError:
            kind = "whole numbers" if KINDS[name] is int else "numbers"
            raise InputError(f"{flag(name)} takes {kind} such as 1,4, not {','.join(texts)}") from None

    def build(self, steps: list[float], sampled: bool) -> list["Method"]:
        """Each method with every combination of the values that it takes. `steps` are the default ones."""
        given = {name: values for name in KINDS if (values := self.values(name))}
        defaults = {"step": steps, **DEFAULTS}
        usual = ["fedavg", "fedprox", "scaffold", *(["auto"] if sampled else ["lbfgs", "auto", "newton"])]
        methods, unused = [], set(given)
        for name in self.values("method") or usual:
            takes = {field.name for field in dataclasses.fields(method_class(name))}
            if "step" not in takes:  # it tunes itself, and its local_steps is only a cap
                takes.discard("local_steps")
            grid = {setting: values for setting, values in (defaults | given).items() if setting in takes}
            unused -= takes
            for chosen in itertools.product(*grid.values()):
                methods.append(MethodOptions(method=name, **dict(zip(grid, chosen, strict=True))).build())
        if unused:
            raise InputError(f"none of these methods takes {flag(min(unused))}")
        return [method for method in methods if method is not None]


@Parameter(name="*", group="Runs")
@dataclass(frozen=True, kw_only=True)
class SweepOptions:
    rounds: int = 50
    """The most rounds of each run."""
    seeds: int = 1
    """How many seeds each setting is run with. They matter with batches or sampled sites."""
    clients_per_round: int | None = None
    """How many sites are sampled in each round; all by default."""
    dropout: float = 0
    """The chance that a site that is drawn does not reply in that round."""
    jobs: int | None = None
    """The number of processes on this machine."""
    scheduler: str | None = None
    """The address of a Dask scheduler whose workers take the runs. They receive the rows."""


def compare(
    *files: Path,
    formula: str,
    family: Literal["gaussian", "binomial", "poisson", "multinomial", "cox"] | None = None,
    l2: Annotated[float, Parameter(name="--l2")] = 0.0,
    out: Path | None = None,
    json: Annotated[bool, Parameter(negative="", show_default=False)] = False,
    grid: GridOptions = GridOptions(),
    sweep: SweepOptions = SweepOptions(),
    table: TableOptions = TableOptions(),  # noqa: B008
) -> None:
    """Tune methods on the sites' tables in a simulation, and compare them at equal budgets.

    Args:
        files: One table per site, or one table with --site.
        formula: As in fedkeel fit.
        family: As in fedkeel fit.
        l2: As in fedkeel fit.
        out: A folder for report.html and the tables as CSV. The same command continues from it.
        json: Print one JSON object in place of the tables.
    """
    from fedkeel.analysis.compare.baselines import likely_steps
    from fedkeel.tables.export import plain
    from fedkeel.tables.specify import specify

    study = table.study(formula, family=family)
    model = specify(table.open(files, study), study, l2)
    problem = model.problem()
    sampled = (sweep.clients_per_round or len(problem)) < len(problem) or sweep.dropout > 0
    methods = grid.build(likely_steps(problem, None), sampled)
    comparison = fedkeel.compare(problem, methods, checkpoint=out and out / "runs", **vars(sweep))

    size = f"{model.design.rows:,} rows at {len(problem):,} sites, {model.family}."
    notes = [f"{size} Steps and losses are on standardised columns.", *model.design.notes]
    if json:
        frames = {"summary": comparison.summary, "runs": comparison.table, "alone": comparison.alone}
        content = {name: frame.to_dict("records") for name, frame in frames.items() if frame is not None}
        record = {"verdict": comparison.verdict, "budgets": comparison.budgets, **content}
        print(json_text.dumps(plain(record | {"notes": [*notes, *comparison.notes]}), indent=1))
    else:
        print(*notes, "", comparison, sep="\n")
    if out is not None:
        print(f"Saved in {out}; open {_save(comparison, out, formula, notes)}", file=sys.stderr)


def _save(comparison: "Comparison", out: Path, formula: str, notes: list[str]) -> Path:
    from fedkeel import report
    from fedkeel.tables.export import write_csv

    frames = {"summary": comparison.summary, "runs": comparison.table.reset_index()}
    for name, frame in (frames | {"history": comparison.history, "alone": comparison.alone}).items():
        if frame is not None:
            write_csv(frame, out / f"{name}.csv")
    return report.comparison_report(comparison, out / "report.html", formula, notes)
