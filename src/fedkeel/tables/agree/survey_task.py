"""The exchange that finds each variable's type and levels. No sum of values leaves the sites in it."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

import numpy as np

from fedkeel.engines.federation import Federation, SourceTask
from fedkeel.exchange.reduce import TOTAL
from fedkeel.privacy.limits import Refusal
from fedkeel.tables.agree.draft import variables
from fedkeel.tables.agree.levels import is_identifier
from fedkeel.tables.agree.names import table_of
from fedkeel.tables.counts import Counts, joined, parted
from fedkeel.tables.disclosure import Disclosure
from fedkeel.tables.flow import read_flows, without_small_counts
from fedkeel.tables.formula.terms import Factor, Formula, parse_formula
from fedkeel.tables.site.columns import MAX_LEVELS
from fedkeel.tables.site.facts import Facts
from fedkeel.tables.site.source import Source
from fedkeel.tables.site.spikes import find_spike
from fedkeel.tables.site.survey import IDENTIFIER, Survey, Surveyor
from fedkeel.tables.study import WITHHELD_ROWS, Study

SURE_IDENTIFIER = 100
"""A real site with more levels than this, nearly one to a row, refuses by itself and pools none of them."""


class Surveyed(NamedTuple):
    counts: Annotated[Counts, TOTAL]
    sums: Annotated[np.ndarray | None, TOTAL]  # for each column of the formula; they stay with the sites


@dataclass(frozen=True)
class AskTypes(SourceTask):
    study: str
    dot: tuple[str, ...] = ()
    decided: tuple[tuple[str, bool], ...] = ()
    """Columns whose type the nodes differed on, and whether each is a category."""
    refuse_identifiers: bool = False

    @property
    def _study(self) -> Study:
        return Study.from_json(self.study)

    @property
    def formula(self) -> Formula:
        return parse_formula(self._study.formula, self.dot)

    @property
    def _apart(self) -> bool:
        return self._study.site_intercepts and not self._study.own_intercepts

    def ask(self, federation: Federation) -> Survey:
        return Survey(**parted(federation.ask(self.client).counts))

    def disclosure(self) -> Disclosure:
        return Disclosure(self._study, apart="all" if self._apart else None)

    def client(self, source: Source) -> Surveyed:
        node, columns = source.node, self.formula.columns
        sums = np.zeros((len(columns), 3), object)
        if (table := table_of(source, self._study)) is None:
            return Surveyed(Counter(), sums)
        most = 0 if self.refuse_identifiers else SURE_IDENTIFIER if node.guarded else MAX_LEVELS
        surveyor = Surveyor(table, self.formula, node.shown_as, node.guarded, most)
        survey, found = surveyor.survey(dict(self.decided), self._apart)
        for place, name in enumerate(columns):
            sums[place] = found.get(name, 0)
        return Surveyed(joined(vars(survey)), sums)

    def released(self, total: Surveyed, min_cell: int) -> Surveyed:
        assert total.sums is not None
        survey = Survey(**parted(total.counts))
        spikes = parted(survey.spikes)
        for name, sums in zip(self.formula.columns, total.sums, strict=True):
            if advice := find_spike(name, spikes[name], sums, self._study, figures=min_cell <= 1):
                survey.verdicts[name, advice] = 1
        survey = replace(survey, spikes=Counter())
        return Surveyed(joined(vars(self._guarded(survey, min_cell) if min_cell > 1 else survey)), None)

    def _guarded(self, survey: Survey, least: int) -> Survey:
        if 0 < sum(flow.used for flow in read_flows(survey.flows, ())) < least:
            raise Refusal(f"the study has fewer than {least} rows; widen --where, or use fewer columns")
        facts = [self._passed(*variable, least).counts for variable in variables(self.formula, survey)]
        unplaced = survey.nodes["unplaced"]
        return replace(
            survey,
            flows=without_small_counts(survey.flows, least),
            nodes=survey.nodes - Counter(unplaced=unplaced * (unplaced < least)),
            facts=joined(dict(enumerate(facts))),
            applied=Counter(rule for rule, rows in survey.applied.items() if rows >= least),
            classes=Counter(survey.classes.keys()),
            least=Counter([least]),
        )

    def _passed(self, factor: Factor, facts: Facts, least: int) -> Facts:
        study, name = self._study, factor.column or factor.name
        passed = facts.without_rare(least, study.keeps_case(name))
        if facts.is_disputed:  # what looks like a rare level may yet be a slip in a number
            return passed
        if facts.levels and is_identifier(len(facts.levels), facts) and not study.accepts(name):
            raise Refusal(f"{name} has nearly as many different values as rows. {IDENTIFIER}")
        if passed.traits["rare"] and not (study.accepts(WITHHELD_ROWS) and (passed.levels or passed.values)):
            cure = (
                "If it means nearly the same as another, merge them with --recode; if it means unknown, "
                "declare it --missing. Otherwise keep the other values with --where"
                if factor.column
                else "Write it so that more rows share each value, as with a cut nearer the middle"
            )
            raise Refusal(
                f"{name} has a value that fewer than {least} rows share. {cure}, or add --accept "
                f"{WITHHELD_ROWS} to leave those rows out"
            )
        return passed
