"""`fedkeel train`."""

import contextlib
import dataclasses
import itertools
import json as json_text
import sys
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

import fedkeel
from fedkeel.cli.deploy_options import DeployOptions
from fedkeel.cli.method_options import CompressionOptions, MethodOptions, RunOptions
from fedkeel.cli.privacy_options import TrainingPrivacyOptions
from fedkeel.errors import InputError

if TYPE_CHECKING:
    from fedkeel.driver.result import Result

BATCH_SIZE = 32


def train(
    target: str,
    /,
    *files: Path,
    out: Path | None = None,
    eval_every: int | None = None,
    dropout: float = 0,
    personal: Annotated[tuple[str, ...], Parameter(negative="", show_default=False)] = (),
    fine_tune: int | None = None,
    exclude_site: Annotated[tuple[str, ...], Parameter(negative="", show_default=False)] = (),
    json: Annotated[bool, Parameter(negative="", show_default=False)] = False,
    method: MethodOptions = MethodOptions(),  # noqa: B008
    run: RunOptions = RunOptions(),  # noqa: B008
    compression: CompressionOptions = CompressionOptions(),  # noqa: B008
    private: TrainingPrivacyOptions = TrainingPrivacyOptions(),  # noqa: B008
    deploy: DeployOptions = DeployOptions(),  # noqa: B008
) -> int:
    """Train the problem that your function returns. Without --method it is auto, on batches of 32 rows.

    With --epsilon the method is private.

    Args:
        target: module:function or file.py:function. It returns a problem from fk.from_torch or fk.Problem,
            or a dict of that as `problem` and any of `validation`, `test` and `metrics`.
        files: Passed to the function as one list of paths. Across sites, each site passes its own.
        out: A folder for weights.safetensors, history.csv and report.html.
        eval_every: Rounds between looks at the loss and held-out scores; 1 by default, and 0 across sites.
        dropout: The chance that a site which is drawn does not reply in that round.
        personal: A pattern of names, such as "head.*", for arrays that stay at each site. May be repeated.
        fine_tune: Local steps that each site takes alone at the end, to make a model of its own.
        exclude_site: A real or rehearsed site to leave out.
        json: Print one JSON object in place of the summary.
    """
    from fedkeel.problems.loading import load_problem

    privacy = private.privacy()
    if method.method is None and method.batch_size is None and privacy is None:
        method = dataclasses.replace(method, batch_size=BATCH_SIZE)
    chosen = method.build(default="auto" if privacy is None else "private")
    keywords: dict[str, Any] = run.keywords() | {
        "dropout": dropout,
        "fine_tune": fine_tune,
        "compression": compression.build(),
        "privacy": privacy,
    }
    if out is not None:
        out.mkdir(parents=True, exist_ok=True)  # now, so that a bad folder does not cost the training
    with contextlib.ExitStack() as stack:
        if json:  # the user's code may print
            stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        problem: Any
        if deploy.remote:
            problem = stack.enter_context(deploy.open_training(target, files, run.checkpoint, exclude_site))
            held_out: dict[str, Any] = {}
        else:
            deploy.check(files or [Path(target)])  # a simulation's function may need no files
            if exclude_site:
                raise InputError("--exclude-site is for real sites; in a simulation, leave that file out")
            problem, held_out = load_problem(target, files)
        problem.keep_personal(personal or None)
        every = int(not deploy.remote) if eval_every is None else eval_every
        result = fedkeel.run(problem, chosen, eval_every=every, **keywords, **held_out)
        absences = list(problem.sites.absences) if deploy.remote else []

    diverged = result.status == "diverged"
    folder = out and _save(result, out / "diverged" if diverged else out)  # never over a good model
    _print(result, absences, list(exclude_site), json)
    if diverged:
        print(f"fedkeel: {result.message}", file=sys.stderr)
    saved = (
        f"Saved in {folder}; open {folder / 'report.html'}" if folder else "Nothing was saved: add --out DIR."
    )
    print(saved, file=sys.stderr)
    return 3 if diverged else 0


def _save(result: "Result", folder: Path) -> Path:
    from fedkeel import report
    from fedkeel.deploy.credentials import file_name
    from fedkeel.tables.export import write_csv

    folder.mkdir(exist_ok=True)
    result.save(folder / "weights.safetensors")
    for client in result.problem.names if result.own_models else ():
        (folder / "clients").mkdir(exist_ok=True)
        result.save(folder / "clients" / file_name(f"{client}.safetensors"), client)
    write_csv(result.history, folder / "history.csv")
    report.run_report(result, folder / "report.html")
    return folder


def _personal(result: "Result") -> list[str]:
    problem = result.problem
    return list(itertools.compress(problem.array_names, problem.personal))


def _print(result: "Result", absences: list[Any], excluded: list[str], as_json: bool) -> None:
    from fedkeel.report.pages.run import size
    from fedkeel.tables.export import plain

    problem, ledger, privacy = result.problem, result.ledger, result.privacy
    scores = {
        name: value
        for name, value in result.rows[-1].items()
        if name == "loss" or (name.startswith(("train_", "validation_", "test_")) and not name.endswith("]"))
    }
    if as_json:
        record = {
            "status": result.status,
            "message": result.message,
            "method": result.method.label,
            "compression": result.compression and result.compression.label,
            "personal": _personal(result),
            "engine": result.engine,
            "sites": problem.names,
            "rows": None if privacy else int(problem.rows.sum()),
            "epsilon": result.epsilon,
            "privacy": privacy and privacy._asdict(),
            "rounds": result.rounds,
            **ledger._asdict(),
            "scores": scores,
            "absences": [absence._asdict() for absence in absences],
            "excluded_sites": excluded,
        }
        print(json_text.dumps(plain(record), indent=1))
        return
    rows = "" if privacy else f", {problem.rows.sum():,} rows"  # a private run does not count them
    gradients = "" if privacy else f" {ledger.gradient_evaluations:,} gradient evaluations,"
    print(f"{problem.start.size:,} parameters{rows} at {len(problem):,} sites.")
    print(f"{result.label}, on the {result.engine} engine. {result.message}")
    traffic = f"{size(ledger.bytes_up)} up and {size(ledger.bytes_down)} down"
    print(f"{ledger.exchanges:,} exchanges,{gradients} {traffic}.")
    if privacy:
        print(privacy)
    for name, value in scores.items():
        print(f"  {name:<{max(map(len, scores))}}  {value:.4g}")
    if kept := _personal(result):
        print(f"Kept by each site, and not in weights.safetensors: {textwrap.shorten(', '.join(kept), 200)}.")
    if result.own_models is None:
        print("Each site has saved its own model in its folder `models`.")
    for round_, site, cause in absences:
        print(f"Round {round_} went on without {site}: {cause}")
    if excluded:
        print(f"Left out by --exclude-site: {', '.join(excluded)}.")
