"""A site's part of the first exchange: its flow of rows, and the type and levels of each variable."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from fedkeel.tables.counts import Counts, joined
from fedkeel.tables.families import FAMILIES
from fedkeel.tables.files.cells import tidy
from fedkeel.tables.flow import count_flows
from fedkeel.tables.formula import syntax
from fedkeel.tables.formula.terms import Factor, Formula, mentioned
from fedkeel.tables.site.columns import DOUBTFUL, MAX_LEVELS, Levels, Numbers
from fedkeel.tables.site.evaluate import Rows, are_typos
from fedkeel.tables.site.facts import FEW_LEVELS, Facts
from fedkeel.tables.site.keys import plain_label
from fedkeel.tables.site.spikes import count_spikes
from fedkeel.tables.site.table import Table
from fedkeel.tables.site.within import levels_by_site, uniform_sites
from fedkeel.tables.study import EVERY_COLUMN

USUAL_CODES = (-1, 0, 1, 2)
IDENTIFIER = (
    "It looks like an identifier, not a category: take it out of the formula (after a dot, with - NAME). "
    "If it is a quantity or a date, give it as a number"
)
_IS_CATEGORY = {"levels": True, "number": False}
_QUANTITY = re.compile(r"[-+<>≤≥~$€£( ]*\d.*")
_BAND = re.compile(r"\(?\d{1,3}(\.\d+)? ?(-|–|to|, ) ?\d{1,3}(\.\d+)?\D*")  # as of ages


@dataclass(frozen=True)
class Survey:
    """A `node` or `site` is the label that it is shown as. Where no unit is named, nodes are counted."""

    flows: Counts = field(default_factory=Counter)
    nodes: Counts = field(
        default_factory=Counter
    )  # taking part, with rows, unplaced (rows that name no site)
    site_column: Counts = field(default_factory=Counter)
    lacks: Counts = field(
        default_factory=Counter
    )  # column that the study mentions but no row needs, and that is not there
    notes: Counts = field(default_factory=Counter)  # (node, note)
    facts: Counts = field(default_factory=Counter)  # by the variable's place in the formula
    spikes: Counts = field(
        default_factory=Counter
    )  # by column; the verdicts take their place before they leave
    verdicts: Counts = field(default_factory=Counter)  # (column, advice on its spike)
    uniform: Counts = field(
        default_factory=Counter
    )  # site whose own intercept would be infinite, unless it is a mean
    classes: Counts = field(default_factory=Counter)  # (site, class), under site intercepts
    rules: Counts = field(default_factory=Counter)  # rule that was tried
    applied: Counts = field(default_factory=Counter)  # rule → rows that it changed
    stand_ins: Counts = field(default_factory=Counter)  # (node, name, the table's own name for that column)
    namesakes: Counts = field(
        default_factory=Counter
    )  # other column, whose name differs as little from one that is used
    least: Counts = field(default_factory=Counter)  # threshold under which counts were hidden


@dataclass(frozen=True)
class Surveyor:
    table: Table
    formula: Formula
    shown_as: Callable[[str], str]
    guarded: bool
    most_identifiers: int
    """The levels from which a category that looks like an identifier here is refused here."""

    @property
    def node(self) -> str:
        return self.shown_as(self.table.name)

    def survey(self, decided: dict[str, bool], apart: bool) -> tuple[Survey, dict[str, np.ndarray]]:
        """The counts, and for each numeric column the power sums by which a spike is judged.

        `decided` says of columns whose type the nodes differed on whether they are categories.
        With `apart`, each hospital's flow goes under its own name.
        """
        table, formula, study, flows = self.table, self.formula, self.table.study, self.table.flows()
        if not len(table.sheet.frame):
            raise table.sheet.fault("the table has no rows")
        rows = Rows(table, np.sort(table.complete.positions))  # in the file's order a column needs no copy
        optional = [r.column for r in study.rules if r.column != EVERY_COLUMN] + mentioned(study.formula)
        takes_part = not all(flow.set_aside for flow in flows)
        unplaced = int((table.site_codes < 0).sum())
        survey = Survey(
            flows=count_flows(flows, str if apart else self.shown_as),
            nodes=Counter({"taking part": takes_part, "with rows": len(rows) > 0, "unplaced": unplaced}),
            site_column=Counter(filter(None, [table.site_column])),
            lacks=Counter({name: takes_part for name in optional if not table.has(name) and name != "site"}),
            rules=Counter(map(str, table.changed)),
            applied=Counter({str(rule): changed.sum() for rule, changed in table.changed.items()}),
        )
        if not len(rows):
            return survey, {}

        notes = list(table.sheet.notes)
        categories = {table.spelling(name): category for name, category in decided.items()}
        outcome = _IS_CATEGORY.get(FAMILIES[study.family].kinds[0]) if study.family else None
        facts, numeric = {}, [*formula.offsets, *filter(None, [formula.entry, formula.time])]
        for place, factor in enumerate(formula.variables):
            category = categories.get(table.spelling(factor.column), None if place else outcome)
            facts[place] = self._facts(rows, factor, category, notes)
            numeric += [] if facts[place].levels else [factor.code]
        sites, sizes = table.site_codes[rows.positions], table.per_site(rows.positions)
        spikes = {
            name: count_spikes(rows.numbers(syntax.quoted(name)), self.node, sites, sizes)
            for name in dict.fromkeys(name for code in numeric for name in syntax.columns_in(code))
            if isinstance(table.column(name), Numbers)
        }
        used, code = (*table.needed, *syntax.columns_in(study.where or "0")), formula.outcome.code
        named = study.site_intercepts and not study.own_intercepts
        survey = replace(
            survey,
            # A note quotes cells and counts lines, which no pooled count has passed.
            notes=Counter({(self.node, note): not self.guarded for note in notes}),
            facts=joined({place: found.counts for place, found in facts.items()}),
            spikes=joined({name: counts for name, (counts, _) in spikes.items()}),
            uniform=Counter(uniform_sites(rows, code) if named else ()),
            classes=Counter(_classes(rows, code) if named and facts[0].levels else ()),
            stand_ins=Counter((self.node, n, own) for n in used if (own := table.spelling(n)) != n),
            namesakes=Counter(table.others_like(used)),
        )
        return survey, {name: sums for name, (_, sums) in spikes.items()}

    def _facts(self, rows: Rows, factor: Factor, category: bool | None, notes: list[str]) -> Facts:
        """The facts of one variable on rows that have it. `category` is None where its cells decide."""
        if factor.basis or syntax.scaled_in(factor.code):
            return self._counted(rows, Facts(), 0, None)
        category = factor.category or category
        column = rows.value(factor.code)
        if category is False or (isinstance(column, Numbers) and not category):
            checked = Numbers(rows.numbers(factor.code), isinstance(column, Numbers) and column.truth)
            return self._counted(rows, Facts(), 0, _few_numbers(checked))
        if isinstance(column, Numbers):
            rows.numbers(factor.code)
        levels = rows.category(factor.code)
        counts = levels.counts()
        present = [levels.labels[index] for index in np.flatnonzero(counts)]
        spelled = ~np.isnan(levels.numbers) & (counts > 0)
        texts = len(rows) - int(counts[spelled].sum())
        if not category and not levels.declared:
            doubtful = any(label.endswith(DOUBTFUL) for label in present)
            if doubtful or not texts or are_typos(texts, len(rows) - texts, int(spelled.sum())):
                if doubtful or spelled.sum() > FEW_LEVELS:
                    rows.numbers(factor.code)
                few = None if texts else _few_numbers(Numbers(rows.numbers(factor.code)))
                return self._counted(rows, Facts(traits=Counter(measured=spelled.sum() > 12)), texts, few)
            if _are_quantities(present, len(rows)):
                rows.numbers(factor.code)
        _check_count(rows, factor, levels, len(present))
        merged = [spellings for spellings in levels.merged if set(present).intersection(spellings)]
        notes += [f"In {factor.name}, {' and '.join(group)} were read as one level" for group in merged[:5]]
        facts, accepted = Facts.of_levels(levels), self.table.study.accepts(factor.column or factor.name)
        if facts.traits["identifier"] and len(present) > self.most_identifiers and not accepted:
            counted = (
                "many different values"
                if self.guarded
                else f"{len(present):,} different values in {len(rows):,} rows"
            )
            raise rows.refusal(0, factor.code, f"is one of {counted}. {IDENTIFIER}")
        return self._counted(rows, facts, texts, levels if len(present) <= 4 else None)

    def _counted(self, rows: Rows, facts: Facts, texts: int, few: Levels | None) -> Facts:
        """The facts with this node's rows, and with its sites' codings where it has `few` values."""
        node = self.node
        facts.nodes[node], facts.numbers[node], facts.texts[node] = 1, len(rows) - texts, texts
        facts.traits.update({"no levels": not facts.levels, "mixed": 0 < texts < len(rows)})
        if few is None:
            return replace(facts, uncoded=Counter([node]))
        labels = [plain_label(tidy(label), few.apart) for label in few.labels]
        for label, count in zip(labels, few.counts(), strict=True):
            facts.values[node, label] += count
        # A small site has only two values by chance, the more readily if they are no usual codes.
        least = 3 if (np.isnan(few.numbers) | np.isin(few.numbers, USUAL_CODES)).all() else 6
        sizes = self.table.per_site(rows.positions)
        for site, size, codes in zip(self.table.sites, sizes, levels_by_site(rows, few), strict=True):
            if len(codes) > 2:
                facts.wide[self.shown_as(site)] += 1
            elif len(codes) == 2 and size >= least:
                facts.pairs[self.shown_as(site), labels[codes[0]], labels[codes[1]]] += size
        return facts


def _are_quantities(labels: list[str], rows: int) -> bool:
    """Whether the labels are dates, percentages or amounts with units, and not bands or numbered names."""
    found = [label for label in labels if _QUANTITY.fullmatch(label) and not _BAND.fullmatch(label)]
    units = {re.sub(r"[\W\d]", "", label) for label in found}
    return (
        (len(labels) > 12 or len(labels) == rows > 8)
        and len(found) > 0.9 * len(labels)
        and len(units) < len(found)
    )


def _check_count(rows: Rows, factor: Factor, levels: Levels, count: int) -> None:
    accepted = rows.table.study.accepts(factor.column or factor.name)
    if count > MAX_LEVELS:
        raise rows.refusal(
            0, factor.code, f"is one of {count:,} levels, and the limit is {MAX_LEVELS:,}. {IDENTIFIER}"
        )
    spellings = len(levels.merged[0]) if levels.merged else 0
    if len(levels.labels) == 1 and spellings > 2 and not accepted:  # such as the genotypes AA, Aa and aa
        fault = "differs from the other values only in case. If case matters, use --case-sensitive COLUMN"
        raise rows.refusal(0, factor.code, fault)


def _few_numbers(column: Numbers) -> Levels | None:
    """The column as levels, if its values are usual codes or else no more than two."""
    if len(set(column.values[:64].tolist())) > len(USUAL_CODES):
        return None
    levels = column.as_levels()
    return (
        levels
        if len(levels.labels) <= 2 or column.truth or np.isin(levels.numbers, USUAL_CODES).all()
        else None
    )


def _classes(rows: Rows, code: str) -> list[tuple[str, str]]:
    levels = rows.value(code).as_levels()
    sites = zip(rows.table.sites, levels_by_site(rows, levels), strict=True)
    return [(site, tidy(levels.labels[index])) for site, codes in sites for index in codes]
