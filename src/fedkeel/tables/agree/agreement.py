"""The two exchanges in which sites agree on a design: types and levels first, then centres and scales."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import numpy as np

from fedkeel.engines.federation import SourceTask
from fedkeel.errors import InputError
from fedkeel.exchange.reduce import EACH
from fedkeel.tables.agree import levels
from fedkeel.tables.agree.draft import draft, nodes_with_rows, variables
from fedkeel.tables.design import Design
from fedkeel.tables.files.cells import matching
from fedkeel.tables.flow import check_losses, listing
from fedkeel.tables.formula.terms import Formula, parse_formula
from fedkeel.tables.record import Record
from fedkeel.tables.site.disclosure import Disclosure
from fedkeel.tables.site.matrix import column_moments
from fedkeel.tables.site.source import Source
from fedkeel.tables.site.survey import Survey, take_survey
from fedkeel.tables.study import Study

if TYPE_CHECKING:
    from fedkeel.engines.federation import Federation


class NodeRecord(NamedTuple):
    record: Annotated[str, EACH]  # a Record as JSON; empty from a site that another answers for


@dataclass(frozen=True)
class ColumnMoments(Record):
    weight: float
    means: tuple[float, ...]
    squares: tuple[float, ...]


@dataclass(frozen=True)
class AskTypes(SourceTask):
    study: str
    categories: tuple[str, ...] = ()
    numbers: tuple[str, ...] = ()
    refuse_identifiers: bool = False
    """As a guarded node always does, so that an identifier's values never leave it."""

    def disclosure(self) -> Disclosure:
        return Disclosure(Study.from_json(self.study))

    def client(self, source: Source) -> NodeRecord:
        if not source.answers_for_node:
            return NodeRecord("")
        table = source.node.table(Study.from_json(self.study))
        decided = dict.fromkeys(self.categories, True) | dict.fromkeys(self.numbers, False)
        refuse_identifiers = self.refuse_identifiers or source.node.guarded
        return NodeRecord(take_survey(table, decided, refuse_identifiers).json)


@dataclass(frozen=True)
class AskMoments(SourceTask):
    design: str

    def disclosure(self) -> Disclosure:
        design = Design.from_json(self.design)
        return Disclosure(design.study, design)

    def client(self, source: Source) -> NodeRecord:
        if not source.answers_for_node:
            return NodeRecord("")
        design = Design.from_json(self.design)
        rows = design.used_rows(source.node)
        weight, means, squares = column_moments(design, rows, weights=design.responses(rows).weights)
        return NodeRecord(ColumnMoments(weight, tuple(means.tolist()), tuple(squares.tolist())).json)


def ask_nodes(federation: "Federation", client: Any, kind: type[Any]) -> list[Any]:
    """Ask every site, and give each node's answer."""
    return [kind.from_json(text) for text in federation.ask(client).record if text]


def agree(federation: "Federation", study: Study) -> Design:
    """The design that the study's formula would have on the pooled table.

    It takes two exchanges, and a third only where a column holds numbers at one node and text at another.
    """
    for text in (study.formula, *study.common_with):
        parse_formula(text)  # a mistake in a formula is found before any site is asked
    surveys = ask_nodes(federation, AskTypes(study.json).client, Survey)
    flows = [flow for survey in surveys for flow in survey.flows]
    taking_part = [survey for survey in surveys if not all(flow.set_aside for flow in survey.flows)]
    for name in surveys[0].lacks:
        if all(name in survey.lacks for survey in taking_part):
            raise InputError(f"no site has a column {name}, which the formula, --missing or --recode names")
    _check_stand_ins(surveys)
    check_losses(flows, study)
    formula = _formula(study, nodes_with_rows(surveys))
    types = {
        factor.column or factor.name: levels.disputed_type(factor.column or factor.name, facts)
        for factor, facts in variables(formula, nodes_with_rows(surveys))
        if not factor.category
    }
    if any(category is not None for category in types.values()):
        categories, numbers = (tuple(name for name in types if types[name] is kind) for kind in (True, False))
        surveys = ask_nodes(federation, AskTypes(study.json, categories, numbers).client, Survey)
    try:
        design = draft(study, formula, surveys)
    except levels.IdentifierError:
        # A node can name the file, line and value.
        federation.ask(AskTypes(study.json, refuse_identifiers=True).client)
        raise
    return _standardise(design, ask_nodes(federation, AskMoments(design.json).client, ColumnMoments))


def _check_stand_ins(surveys: Sequence[Survey]) -> None:
    """Two names that one table gives to different columns are not spellings of each other at another."""
    others = {name for survey in surveys for name in survey.namesakes}
    for survey in surveys:
        for name, own in survey.stand_ins.items():
            if own in others:
                raise InputError(
                    f"{survey.node} has no column {name}. Its {own} is another column at other sites"
                )


def _formula(study: Study, surveys: Sequence[Survey]) -> Formula:
    """The formula with its `.` spelled out, in the first node's order."""
    first = surveys[0]
    distinct = {name for survey in surveys for name in survey.namesakes}
    for other in surveys[1:]:
        for has, lacks in ((first, other), (other, first)) if set(first.dot) != set(other.dot) else ():
            absent = (name for name in has.dot if name not in lacks.dot)
            if extra := [name for name in absent if name in distinct or not matching(name, lacks.dot)]:
                raise InputError(
                    f"the . in the formula stands for {listing(extra)} at {has.node}, but {lacks.node} "
                    f"has no such column. If it has another name there, use --rename; "
                    f"if the model can do without it, write - {extra[0]}"
                )
    return parse_formula(study.formula, first.dot)


def _standardise(design: Design, parts: Sequence[ColumnMoments]) -> Design:
    parts = [part for part in parts if part.weight]
    if not parts:
        raise InputError(f"the weights in column {design.study.weights} are all zero")
    weights = np.array([part.weight for part in parts])
    means, squares = np.array([p.means for p in parts]), np.array([p.squares for p in parts])
    with np.errstate(all="ignore"):
        centres = means[0] + weights @ (means - means[0]) / weights.sum()
        scales = np.sqrt((squares.sum(axis=0) + weights @ (means - centres) ** 2) / weights.sum())
    if not np.isfinite(scales).all():
        raise InputError(
            f"{design.columns[np.isfinite(scales).argmin()]} is too large to compute with; rescale it"
        )
    scales[scales <= 1e-13 * np.abs(centres)] = 1
    # Centring needs an intercept or a baseline hazard to absorb it, and would fill a sparse matrix.
    centres *= not design.sparse and (design.intercept or design.time_code is not None)
    centres[: design.intercept] = 0
    return replace(design, centres=tuple((centres + 0.0).tolist()), scales=tuple(scales.tolist()))
