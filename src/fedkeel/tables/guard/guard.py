"""The guard of a real site's table. It judges what a task declares, before the task runs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fedkeel.privacy.guard import Guard
from fedkeel.privacy.limits import Declined, Refusal
from fedkeel.privacy.pool import Pool, Pooling
from fedkeel.privacy.shares import Flaw
from fedkeel.randomness import fold
from fedkeel.tables.design import Design
from fedkeel.tables.disclosure import Disclosure
from fedkeel.tables.formula import syntax
from fedkeel.tables.guard.admission import Admission
from fedkeel.tables.guard.cells import cells_of
from fedkeel.tables.guard.clusters import check_cluster_column, check_hospitals
from fedkeel.tables.guard.columns import columns_of
from fedkeel.tables.guard.corrections import with_corrections
from fedkeel.tables.guard.exclusions import check_exclusions, excluded
from fedkeel.tables.guard.gaps import check_draws, with_gaps
from fedkeel.tables.guard.memory import Release, ReleaseMemory
from fedkeel.tables.guard.moments import pooled_moments
from fedkeel.tables.guard.names import aliases_of, label_of, selection_of, variables_of
from fedkeel.tables.guard.steepness import steepness
from fedkeel.tables.guard.summaries import exposing_variables
from fedkeel.tables.site.groups import names_sites
from fedkeel.tables.site.source import Source

ALL_SITES = "all sites"
WITHHELD_ROWS = "withheld-rows"


class Admitted(NamedTuple):
    withheld: np.ndarray
    """Of the table's rows."""
    alone: frozenset[str] | None = None
    """The hospitals that may be shown apart, once that has been asked."""
    all_alone: bool = False
    """Whether those of every site may."""


class TableGuard(Guard):
    def __init__(
        self,
        memory: ReleaseMemory,
        sources: Mapping[str, Source],
        pool: Pool,
        admitted: dict[Any, Any],
        dry: bool,
    ) -> None:
        super().__init__(sources, pool, {} if dry else admitted, dry)
        self.memory, self.node = memory.draft() if dry else memory, next(iter(sources.values())).node
        self.node.begin(ALL_SITES if pool.secure else pool.name, pool.limits.min_cell)
        self.node.secret = memory.keyed(b"imputed values")

    @property
    def together(self) -> list[str]:
        return [hospital for held in self.pool.hospitals.values() for hospital in held]

    def check_batch(self, rows: int, parameters: int) -> None:
        if parameters:  # all of a hospital's rows were judged in the total
            self.pool.limits.check_rows(rows, parameters, "a batch")

    def key(self, key: Any) -> Any:
        """The sums of enough known batches could be solved for each row."""
        return (
            fold(key, int.from_bytes(self.memory.keyed(b"batches")[:3]))
            if self.pool.limits.min_cell > 1
            else key
        )

    def admit(self, disclosure: Any, apart: bool = False) -> Pooling[None]:
        if not isinstance(disclosure, Disclosure):
            raise Declined("it holds a table; to train, it must join with --train MODULE:FUNCTION")
        if not self.pool.complete:
            raise Refusal("a table's sums need every site of the roster")
        if disclosure.shows_rows and self.pool.limits.min_cell > 1:
            raise Refusal(
                f"{disclosure.shows_rows}, which shows single people; every site would have to join with "
                "--min-cell 1"
            )
        for other in disclosure.others:
            yield from self.admit(other)
        design, study = disclosure.design, disclosure.study
        if design is not None and design.study != study:
            raise Declined("the request's design is of another study")
        table = self.node.table(study)
        check_exclusions(self.pool, self.memory, study)
        if any(names_sites(table, name) for name in variables_of(table, design)):
            self.require_own_figures("a term or a filter that names sites shows their own figures")
        shown = disclosure.apart or ("all" if apart and not disclosure.shows_rows else None)
        if shown:
            self.require_own_figures("the request shows the sites' own figures")
        if design is None:
            if apart and self.pool.limits.min_cell > 1 and len(self.sources) > 1:
                raise Refusal("it shows its hospitals apart only within a model of its table")
            return
        key = replace(design, centres=(), scales=()).json
        if key not in self.admitted:
            self.admitted[key] = Admitted((yield from self._admit_design(design)))
        admitted: Admitted = self.admitted[key]
        self.node.withhold(study, admitted.withheld)
        self.rows_chosen = np.packbits(admitted.withheld).tobytes()
        if shown and len(self.together) > 1:
            if admitted.alone is None:
                admitted = self.admitted[key] = yield from self._admit_apart(design, admitted)
            if shown == "all" and not admitted.all_alone:
                raise Refusal(
                    "the request shows hospitals apart, and one of them is too small or too uneven for that"
                )
            self.node.hidden = self.sources.keys() - (admitted.alone or set())
        if disclosure.drawn and self.pool.limits.min_cell > 1 and disclosure.drawn[0] not in self.admitted:
            yield from check_draws(self.pool, disclosure.drawn[1](self.node))
            self.admitted[disclosure.drawn[0]] = admitted
        brought = disclosure.predictions
        if brought and self.pool.limits.min_cell > 1 and (key, brought[0]) not in self.admitted:
            yield from self._admit_predictions(design, brought[1](self.node))
            self.admitted[key, brought[0]] = admitted
        if disclosure.batch:
            self.check_batch(disclosure.batch, len(design.parameter_names(design.columns)))
        if disclosure.clustered:
            yield from check_hospitals(self.pool, design, design.used_rows(self.node))

    def _admission(self, design: Design) -> Pooling[Admission]:
        rows = design.eligible_rows(self.node)
        if not design.pooled and (orders := rows.table.formula.pooled_orders()):
            design = replace(design, pooled=(yield from pooled_moments(self.pool, rows, orders)))
            rows = rows.given(dict(design.pooled))
        patients = self.memory.numbers(rows.table.sheet)[rows.positions]
        cells = yield from cells_of(self.pool, design, rows)
        cells = with_gaps(cells, design, rows, self.pool.limits.min_cell)
        variables = aliases_of(design.study, variables_of(rows.table, design))
        label = label_of(design.study.formula, design.study)
        columns = with_corrections(columns_of(design, rows), design, rows, patients, self.memory, variables)
        return Admission(self.pool, self.memory, design, rows, patients, columns, cells, label, variables)

    def _admit_design(self, design: Design) -> Pooling[np.ndarray]:
        """The table's rows that must be withheld."""
        admission = yield from self._admission(design)
        yield from check_cluster_column(self.pool, design, admission.rows)
        study, table = design.study, admission.rows.table
        accepted, selection = study.accepts(WITHHELD_ROWS), selection_of(table)
        # The same choice of rows gets the same rows again, as two nested models need.
        before = [each.withheld for each in self.memory.releases if accepted and each.selection == selection]
        withheld = np.isin(admission.patients, before[-1] if before else [])
        trial = yield from admission.trial(~withheld)
        if trial.reason and design.weighting:  # to withhold the heaviest rows would change the estimand
            raise Refusal(
                "under the propensity weights one patient would carry a sum; merge the rare levels of both "
                "models, use --estimand overlap, or keep to comparable patients with --where"
                if trial.new
                else trial.reason
            )
        if trial.reason:
            # Standardised means are of the rows that their model was fitted to.
            found = None if design.held else (yield from admission.withholding(trial))
            if found is None or not accepted:
                raise Refusal(
                    trial.reason
                    + f", or let the sites leave out a few rows with --accept {WITHHELD_ROWS}" * bool(found)
                )
            withheld, trial = found
        left_out = excluded(self.pool, study)
        self._remember(Release(trial.new, left_out, selection, admission.patients[withheld]))
        if self.pool.limits.min_cell > 1:  # times are new even where no column is
            self._remember(Release([p for p in admission.columns.first_times if len(p.patients)], left_out))
        mask = np.zeros(len(table.site_codes), bool)
        mask[admission.rows.positions[withheld]] = True
        return mask

    def _admit_apart(self, design: Design, admitted: Admitted) -> Pooling[Admitted]:
        admission = yield from self._admission(design)
        rows = admission.rows
        kept, codes = ~admitted.withheld[rows.positions], rows.table.site_codes[rows.positions]
        own = {name: kept & (codes == source.index) for name, source in self.sources.items()}
        apart = {name: admission.patients[mask] for name, mask in own.items() if admission.stands_alone(mask)}
        hidden = yield from self.pool.total(len(own) - len(apart))
        trial = yield from admission.trial(kept, apart)
        if trial.reason:  # the totals less those shown would give too few patients, so the smallest join them
            sizes = yield from self.pool.total(Counter((len(p), name) for name, p in apart.items() if len(p)))
            smallest, joining = [name for _, name in sorted(sizes)], 0
            while trial.reason:
                if (joining := 2 * joining or 1) >= len(smallest):
                    raise Refusal("the hospitals' own figures, with the totals, would expose a patient")
                apart = {name: rows for name, rows in apart.items() if name not in smallest[:joining]}
                trial, hidden = (yield from admission.trial(kept, apart)), hidden + 1
        self._remember(Release(trial.new, excluded(self.pool, design.study)))
        return admitted._replace(alone=frozenset(apart), all_alone=not hidden)

    def _remember(self, release: Release) -> None:
        if release.summed:
            self.memory.add(release)

    def flaw(
        self, disclosure: Any, models: Mapping[str, Sequence[np.ndarray]] | None, apart: bool
    ) -> Pooling[Flaw | None]:
        if self.pool.limits.min_cell <= 1:
            return None
        shown = [name for name, source in self.sources.items() if source.stands_alone]
        alone = shown if (apart or disclosure.apart) and len(self.together) > 1 else []
        flaws = []
        for each in (disclosure, *disclosure.others) if models is None else [disclosure]:
            if models is not None or each.models:
                at = dict.fromkeys(self.sources, each.models) if models is None else models
                sources = {name: each.seen_as(s) if each.seen_as else s for name, s in self.sources.items()}
                flaws.append((yield from steepness(self.pool, each.recipe, sources, at, alone)))
        return Flaw.STEEP if Flaw.STEEP in flaws else next(filter(None, flaws), None)

    def screened(self, disclosure: Any, released: Any) -> Pooling[Any]:
        summaries, study = disclosure.summaries, disclosure.study
        if summaries is None or self.pool.limits.min_cell <= 1:
            return released
        hidden, new = yield from exposing_variables(
            self.pool, self.memory, self.node, study, summaries.summed_over(self.node, released)
        )
        if hidden:
            released = summaries.without(released, hidden)
            left = summaries.summed_over(self.node, released)
            shown = {name for name, sets in left.items() if sets.shape[1] and name not in hidden}
            new = [part for part in new if part.terms[0] in shown]
        self._remember(Release(new, excluded(self.pool, study)))
        return released

    def _admit_predictions(self, design: Design, columns: np.ndarray) -> Pooling[None]:
        """The scores of enough chosen models, or of one that ranks a patient alone, give that outcome."""
        sets = dict.fromkeys(syntax.columns_in(design.outcome_code), columns)
        exposing, new = yield from exposing_variables(self.pool, self.memory, self.node, design.study, sets)
        if exposing:
            raise Refusal(
                "the model's predictions, alone or with those that were scored before, would set one patient "
                "apart; score a model with coarser terms, or score it on more rows"
            )
        self._remember(Release(new, excluded(self.pool, design.study)))
