"""What became of each site's rows, and the losses that make a study another one."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from fedkeel.errors import InputError
from fedkeel.tables.counts import ALL_SITES, Counts, joined, parted, summed
from fedkeel.tables.study import ROW_LOSS, Study

NOTABLE_SITE = 20  # rows
EXCLUDED = "it was excluded by name"


@dataclass(frozen=True)
class Flow:
    """The rows of one site, or of all in a secure sum."""

    site: str
    read: int
    filtered: int
    missing: int
    used: int
    missing_by: dict[str, int] = field(hash=False)  # a row may lack several columns; 0 is not shown
    set_aside: str = ""  # the reason, if none of its rows is used whatever they hold
    withheld: int = 0  # complete rows that the sites left out to protect someone

    @property
    def aside(self) -> int:
        return self.read - self.filtered - self.missing - self.withheld - self.used

    @property
    def left_out(self) -> str:
        """The causes, in words."""
        columns = ", ".join(f"{name} {count}" if count else name for name, count in self.missing_by.items())
        causes = [
            f"{self.filtered} by the filter" if self.filtered else "",
            f"{self.missing} incomplete ({columns})" if self.missing else "",
            f"{self.withheld} withheld" if self.withheld else "",
            "set aside" if self.set_aside else f"{self.aside} at sites set aside" if self.aside else "",
        ]
        return "; ".join(filter(None, causes))


def count_flows(flows: Iterable[Flow], shown_as: Callable[[str], str]) -> Counts:
    """The flows as counts, under their sites' labels. An excluded site has no share in a pooled label."""
    counts: Counts = Counter()
    for flow in flows:
        label = shown_as(flow.site)
        if not flow.set_aside:
            rows = {name: getattr(flow, name) for name in ("filtered", "missing", "used", "aside")} | {
                "sites": 1
            }
            emptied = not (flow.used or flow.aside) and flow.missing >= NOTABLE_SITE
            parts = {
                "rows": rows,
                "missing_by": flow.missing_by,
                "emptied": flow.missing_by if emptied else {},
            }
            counts.update(joined({label: joined(parts)}))
        elif label == flow.site:
            counts.update(joined({label: joined({"rows": {"excluded": flow.read, "sites": 1}})}))
    return counts


def without_small_counts(counts: Counts, least: int) -> Counts:
    """A cause that took under `least` rows is left out. Its rows are then not among those read, either."""
    kept = {}
    for label, own in parted(counts).items():
        parts = parted(own)
        rows = Counter(
            {name: n for name, n in parts["rows"].items() if n >= least or name in ("used", "sites")}
        )
        missing, by = rows["missing"], parts["missing_by"]
        implied = [*by.values(), *(missing - count for count in by.values()), by.total() - missing]
        columns = (
            {"missing_by": by} if not any(0 < n < least for n in implied) else {"lacking": Counter(by.keys())}
        )
        emptied = Counter(parts["emptied"].keys())
        kept[label] = joined({"rows": rows, **(columns | {"emptied": emptied} if missing else {})})
    return joined(kept)


def read_flows(counts: Counts, names: Sequence[str]) -> list[Flow]:
    """The inverse of `count_flows`, in the order of the sites' `names`."""
    flows, place = [], {name: index for index, name in enumerate(names)}
    for label, own in parted(counts).items():
        parts = parted(own)
        rows, by = parts["rows"], dict.fromkeys(parts["lacking"], 0) | parts["missing_by"]
        causes = rows["filtered"], rows["missing"], rows["used"]
        flows.append(
            Flow(
                label,
                sum(causes) + rows["aside"] + rows["excluded"],
                *causes,
                by,
                EXCLUDED * bool(rows["excluded"]),
            )
        )
    return sorted(flows, key=lambda flow: place.get(flow.site, -1))


def check_losses(flows: Sequence[Flow], counts: Counts, study: Study) -> None:
    """Refuse a study with no rows, or one that missing values have turned into a study of other patients."""
    used, missing = sum(flow.used for flow in flows), sum(flow.missing for flow in flows)
    if not used and any(flow.aside and not flow.set_aside for flow in flows):
        raise InputError(
            "the outcome varies within no site, so nothing is left to fit beside site intercepts"
        )
    if not used and not missing:
        cause = (
            f"{study.where_in_short} keeps no row"
            if any(f.filtered for f in flows)
            else "no site has any rows"
        )
        raise InputError(f"there is nothing to fit: {cause}")
    if not used:
        raise InputError(f"there is nothing to fit: every row has a missing value ({_causes(flows)})")
    if study.accepts(ROW_LOSS):
        return
    found = {label: by for label, own in parted(counts).items() if (by := parted(own)["emptied"])}
    # A pooled flow does not say how many of its incomplete rows were those of the emptied sites.
    emptied = [
        replace(flow, missing_by=dict.fromkeys(found[flow.site], 0)) if flow.used else flow
        for flow in flows
        if flow.site in found
    ]
    lost = f"every row of {some_of(flow.site for flow in emptied)}"
    used += sum(flow.aside for flow in flows if not flow.set_aside)
    if missing > used:
        raise InputError(
            f"missing values would drop {missing:,} of {used + missing:,} rows "
            f"({_causes(flows)}){', including ' + lost if emptied else ''}, which makes this another study. "
            "If the model can do without those columns, take them out; to impute the terms' values, add "
            f"--impute 20; if the complete rows are the study that you want, add --accept {ROW_LOSS}"
        )
    if emptied:
        raise InputError(
            f"missing values would drop {lost} ({_causes(emptied)}), which makes this another study. If the "
            "model can do without the column, take it out; to impute a term's values, add --impute 20; if "
            f"the study can do without those rows, add --accept {ROW_LOSS}"
        )


def _causes(flows: Sequence[Flow]) -> str:
    causes = summed(item for flow in flows for item in flow.missing_by.items())
    return listing([f"{name} is missing" + f" in {n:,}" * bool(n) for name, n in causes.most_common()])


def some_of(labels: Iterable[str], pooled: str = "some sites") -> str:
    """The sites behind these labels, in words. A secure sum does not say which of its sites they are."""
    return listing([pooled if label == ALL_SITES else label for label in dict.fromkeys(labels)])


def listing(items: Sequence[str], most: int = 6) -> str:
    """`a, b and c`, cut short where it would be long."""
    comma = "; " if any(", " in item for item in items) else ", "
    if len(items) > most:
        return f"{comma.join(items[:most])} and {len(items) - most:,} more"
    return " and ".join(filter(None, [comma.join(items[:-1]), *items[-1:]]))
