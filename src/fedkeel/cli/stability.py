"""`fedkeel stability`."""

import json as json_text
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from fedkeel.cli.deploy_options import DeployOptions
from fedkeel.cli.dry_run import report_dry_run
from fedkeel.cli.method_options import MethodOptions, RunOptions, flag
from fedkeel.cli.table_options import TableOptions
from fedkeel.errors import InputError

if TYPE_CHECKING:
    from fedkeel.analysis.stability_map import StabilityMap
    from fedkeel.analysis.verdict import Verdict
    from fedkeel.methods.base import Method
    from fedkeel.problems.problem import Problem

Switch = Annotated[bool, Parameter(negative="", show_default=False)]
MOST_GUESSED_STEPS = 32


def stability(
    *files: Path,
    formula: str,
    family: Literal["gaussian", "binomial", "poisson", "multinomial", "cox"] | None = None,
    l2: Annotated[float, Parameter(name="--l2")] = 0.0,
    dropout: float = 0,
    by_site: Switch = False,
    advise: Switch = False,
    exchange_cost: float = 100,
    out: Path | None = None,
    json: Switch = False,
    table: TableOptions = TableOptions(),  # noqa: B008
    method: MethodOptions = MethodOptions(),  # noqa: B008
    run: RunOptions = RunOptions(),  # noqa: B008
    deploy: DeployOptions = DeployOptions(),  # noqa: B008
) -> int:
    """Say whether a run, with its sampling, dropouts and batches, would settle, and how close to the answer.

    The method is scaffold unless named. With no method flags at all, its best step and local steps are
    chosen. With --rounds it is also run. Exits with 0 for any verdict, and 2 for bad input.

    Args:
        files: One table per site, or one table with --site.
        formula: As for fit.
        family: As for fit.
        l2: A ridge penalty, as for fit.
        dropout: The chance that a site that is drawn does not reply in that round.
        by_site: Ask real sites for their own Hessians, which they may refuse. Otherwise they give totals.
        advise: Add the most local steps that this step bears, and the best pair of the two.
        exchange_cost: For that advice, how many local gradients take as long as one exchange.
        out: A folder for report.html, verdict.json and map.csv.
        json: Print one JSON object in place of the text.
    """
    from fedkeel.tables.estimating import Analysis
    from fedkeel.tables.foresight import foresee_fit
    from fedkeel.tables.specify import specify
    from fedkeel.values import check_number

    check_number("--exchange-cost", exchange_cost, zero=True)
    chosen = None if method == MethodOptions() else method.build("scaffold")
    study = table.study(formula, family=family)
    if out is not None:
        out.mkdir(parents=True, exist_ok=True)
    with deploy.open(list(files), table, study, checkpoint=run.checkpoint) as federation:
        if deploy.dry_run:
            foreseen = foresee_fit(federation, study, Analysis(), chosen, run.keywords(), apart=by_site)
            return report_dry_run(federation, study, foreseen, json)
        model = specify(federation, study, l2)
        options = run.keywords() | ({"dropout": dropout} if dropout else {})
        verdict, chart = _verdict(model.problem(), chosen, exchange_cost, by_site, options)

    if chart is None and (advise or out is not None):
        chart = verdict.map()
    advice, sentences = ({}, []) if chart is None else _advice(verdict, chart, exchange_cost)
    if advise and chart is None:
        sentences = [
            "No advice: it needs a fixed step with local steps, and each site's Hessian (--by-site)."
        ]
    design = model.design
    about = {
        "formula": formula,
        "family": model.family,
        "rows": design.rows,
        "rows_dropped": design.rows_dropped,
    }
    record = json_text.dumps(verdict.to_dict() | about | advice | {"table_notes": design.notes}, indent=1)
    heading = [
        f"{formula} ({model.family}): {design.rows:,} rows at {len(verdict.plan.problem)} sites, "
        f"{design.rows_dropped:,} dropped. Steps and distances are on standardised columns.",
        *design.notes,
    ]
    blocks = ["\n".join(heading), verdict.summary(), "\n".join(sentences)]
    print(record if json else "\n\n".join(filter(None, blocks)))
    if out is not None:
        from fedkeel import report
        from fedkeel.tables.export import write_csv

        (out / "verdict.json").write_text(record, encoding="utf-8")
        if chart is not None:
            write_csv(chart.frame(), out / "map.csv")
        page = out / "report.html"
        report.stability_report(
            verdict, page, chart, notes=[*heading, *sentences], exchange_cost=exchange_cost
        )
        print(f"Saved in {out}; open {page}", file=sys.stderr)
    return 0


def _verdict(
    problem: "Problem", method: "Method | None", exchange_cost: float, by_site: bool, options: dict[str, Any]
) -> "tuple[Verdict, StabilityMap | None]":
    """The verdict, and the map if one was needed to choose the method."""
    from fedkeel.analysis.finding import Finding
    from fedkeel.analysis.minimiser import Subject
    from fedkeel.analysis.stability_map import map_of
    from fedkeel.analysis.verdict import Verdict
    from fedkeel.driver.run import planned, run
    from fedkeel.methods.scaffold import Scaffold

    luck = {name: options[name] for name in ("clients_per_round", "dropout", "seed") if name in options}
    if "rounds" not in options and (idle := options.keys() - luck.keys()):
        raise InputError(f"{flag(min(idle))} is for a run: add --rounds")
    plan = planned(problem, method or Scaffold(step=1), **luck)
    subject, pairs = Subject(problem, by_site=by_site), None
    if method is None:
        curvature = subject.point.curvature
        if curvature.pooled_only:  # there is no map, so take ηL near 1/2 and Kηδ at most 1
            step = float(f"{0.5 / (curvature.smoothness or 1):.2g}")
            pair = step, int(1 / max(step * curvature.dissimilarity, 1 / MOST_GUESSED_STEPS))
        else:
            pairs = None if curvature.hessians is None else map_of(Finding(subject, plan), None, None)
            if pairs is None or (best := pairs.best(exchange_cost)) is None:
                raise InputError("no step could be chosen for this model; give --step and --local-steps")
            pair = best.step, best.local_steps
        plan = planned(problem, Scaffold(step=pair[0], local_steps=pair[1]), **luck)
    watched = int(problem.simulated)
    result = run(problem, plan.method, eval_every=watched, **options) if "rounds" in options else None
    return Verdict(subject, plan, run=result), pairs


def _advice(
    verdict: "Verdict", chart: "StabilityMap", exchange_cost: float
) -> tuple[dict[str, Any], list[str]]:
    from fedkeel.analysis.advice import MOST_LOCAL_STEPS, affordable_local_steps, stable_up_to

    assert verdict.step is not None
    limit = int(chart.local_steps[-1]) if verdict.noisy else MOST_LOCAL_STEPS
    limit = min(limit, affordable_local_steps(verdict))
    most, best = (
        stable_up_to(verdict, verdict.step, limit),
        chart.best(exchange_cost),
    )
    bears = {0: "not even one local step is stable", limit: f"no limit was found up to K = {most}"}
    sentences = [
        f"With a step of {verdict.step:.4g}, {bears.get(most, f'rounds are stable up to K = {most}')}."
    ]
    if best is not None:
        sentences.append(
            f"If an exchange costs {exchange_cost:g} local gradients, the best pair on the map is --step "
            f"{best.step:.4g} --local-steps {best.local_steps}: "
            f"{best.rounds_per_tenfold:,.1f} rounds per tenfold gain."
        )
    return {"max_local_steps": most, "best": best and best._asdict()}, sentences
