"""The scores of a validation, their summary over the sites, and their forms for readers and programs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from fedkeel.display import Displayed
from fedkeel.tables.analyses.meta_analysis import random_effects
from fedkeel.tables.export import plain
from fedkeel.tables.text import MOST_SITES, frame_text

LINES = ("calibration_slope", "calibration_intercept")


@dataclass(frozen=True, eq=False, repr=False)
class Validation(Displayed):
    by_site: pd.DataFrame
    """Empty where real sites were not asked for their own scores."""
    overall: pd.Series
    """Over all predicted rows. `auc` is over all pairs; `auc_within_sites` and the C-index compare rows of
    the same site."""
    calibration: pd.DataFrame | None
    """For a binomial model, by tenths of predicted risk."""
    folds: int
    """The refits: one for each site, unless there are so many that groups were left out."""
    notes: tuple[str, ...] = ()

    @property
    def all_sites(self) -> pd.DataFrame:
        """`overall` as a line to go with `by_site`."""
        line = self.overall.to_frame("all sites").T.astype({"rows": int})
        return line.assign(note="")[self.by_site.columns]

    def in_brief(self, each_site: bool = True) -> pd.DataFrame:
        """For reading: a line for each site and one for all, with intervals and errors in brackets."""
        table = (
            pd.concat([self.by_site, self.all_sites]) if each_site and len(self.by_site) else self.all_sites
        )
        brief = table.drop(columns=table.filter(regex="_(se|lower|upper)$")).assign(
            rows=table["rows"].astype(float)
        )
        forms = {"auc": "{0:.3f} ({2:.3f} to {3:.3f})"} | dict.fromkeys(LINES, "{0:.3f} ({1:.3f})")
        for name in forms.keys() & set(table):
            cells = table.filter(regex=f"^{name}").astype(float).to_numpy()
            brief[name] = [
                "-" if np.isnan(c[0]) else forms[name].format(*c).partition(" (nan")[0] for c in cells
            ]
        headers = {"auc": "AUC (95% interval)", LINES[0]: "slope (SE)", LINES[1]: "intercept (SE)"}
        brief = brief if brief["note"].any() else brief.drop(columns="note")
        return brief.rename(columns=headers).rename_axis("site").reset_index()

    @property
    def across_sites(self) -> pd.DataFrame | None:
        """The random-effects summary of each score that has errors, with an interval for a new site.

        The AUC is summarised on the logit scale, on which its τ² stays.
        """
        own, lines = self.by_site.filter(regex="auc|calibration").astype(float), {}
        if "auc" in own:
            found = random_effects(*logits(own["auc"].to_numpy(), own["auc_se"].to_numpy()))._asdict()
            ends = ("estimate", "lower", "upper", "prediction_lower", "prediction_upper")
            lines["auc"] = found | {name: special.expit(found[name]) for name in ends}
            lines["auc"]["std_error"] *= lines["auc"]["estimate"] * (1 - lines["auc"]["estimate"])
        for name in own.columns.intersection(LINES):
            lines[name] = random_effects(own[name].to_numpy(), own[f"{name}_se"].to_numpy())._asdict()
        lines = {name: line for name, line in lines.items() if line["sites"] > 1}
        return pd.DataFrame.from_dict(lines, orient="index").rename_axis("score") if lines else None

    @property
    def pairs_compared(self) -> str:
        """Which pairs of rows the overall measure of discrimination is over, if there is one."""
        if "c_index" in self.overall:
            return "The C-index of all sites is over the pairs within a site and stratum."
        if "auc" not in self.overall:
            return ""
        within = f"Over the pairs within a site it is {self.overall['auc_within_sites']:.4f}."
        if np.isnan(self.overall["auc"]):
            return f"The AUC over all pairs is not known, as the sites are in no secure sum. {within}"
        return f"The AUC of all sites is over all pairs. {within}"

    def paragraphs(self, title: str) -> list[str]:
        few = len(self.by_site) <= MOST_SITES
        parts = [f"{title}\n{frame_text(self.in_brief(few), index=False)}"]
        if (across := self.across_sites) is not None:
            table = across.drop(columns=["q", "p_value"]).rename(
                columns=lambda name: name.replace("prediction", "new site")
            )
            parts.append(f"Random-effects summary of the sites' scores\n{frame_text(table)}")
        if self.calibration is not None:
            parts.append(
                f"Calibration by tenths of predicted risk\n{frame_text(self.calibration, index=False)}"
            )
        return parts

    def __repr__(self) -> str:
        notes = "\n".join(filter(None, [self.pairs_compared, *self.notes]))
        return "\n\n".join(filter(None, [*self.paragraphs("Scores of the predictions"), notes]))

    def frames(self) -> dict[str, pd.DataFrame | None]:
        """The tables by name, each with its labels in columns."""
        across = self.across_sites
        return {
            "validation_by_site": self.by_site.reset_index(),
            "validation_overall": self.overall.to_frame().T,
            "validation_across_sites": None if across is None else across.reset_index(),
            "calibration": self.calibration,
        }

    def to_dict(self) -> dict[str, Any]:
        """As `fedkeel validate --json` prints it."""
        tables = {
            name: frame.to_dict("records") for name, frame in self.frames().items() if frame is not None
        }
        return plain({"validation": self.overall.to_dict(), **tables, "notes": self.notes})


def logits(auc: Any, error: Any) -> tuple[Any, Any]:
    with np.errstate(all="ignore"):
        return special.logit(auc), error / (auc * (1 - auc))
