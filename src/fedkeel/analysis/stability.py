"""`fk.stability`."""

from __future__ import annotations

from typing import Any

from fedkeel.analysis.minimiser import Subject
from fedkeel.analysis.verdict import Verdict
from fedkeel.driver.result import Result
from fedkeel.driver.run import planned
from fedkeel.methods.base import Method
from fedkeel.methods.compression.compressors import Compressor
from fedkeel.problems.problem import Problem
from fedkeel.values import check_number


def stability(
    problem: Problem,
    method: Method,
    at: Any = None,
    *,
    clients_per_round: int | None = None,
    dropout: float = 0,
    compression: Compressor | None = None,
    start: Any = None,
    rounds: int = 100,
    seed: int = 0,
    by_site: bool = False,
    tolerance: float | None = None,
    rows: int | None = None,
) -> Verdict:
    """Whether the run that `fk.run` would make with these arguments settles, or for a network trains.

    Args:
        at: judge only near this model: parameters, or the result of a run. By default the verdict is taken
            at the minimiser, and checked from the start.
        clients_per_round, dropout, compression, start, seed: as in `fk.run`.
        rounds: the length of the run. A schedule is tried for that long, and a network's pilots for a tenth.
        by_site: ask real sites for their own Hessians, which they may refuse. Otherwise they give totals.
        tolerance: for the radius. By default 0.005 of it for random rounds, and 1e-3 if the Hessians are
            too large to hold.
        rows: the most rows of each client behind a Hessian-vector product. By default all, except on a
            large network.
    """
    plan = planned(problem, method, clients_per_round, dropout, start, rounds, seed, compression)
    if tolerance is not None:
        check_number("tolerance", tolerance, below=1)
    return Verdict(
        Subject(problem.replaced(personal=()) if problem.personal else problem, at, rows, by_site),
        plan,
        tolerance,
        at if isinstance(at, Result) else None,
    )
