"""What became of each site's rows, and the losses that make a study another one."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from fedkeel.errors import InputError
from fedkeel.tables.study import ROW_LOSS, Study

NOTABLE_SITE = 20  # rows


@dataclass(frozen=True)
class Flow:
    """One site's rows. Unless the site is set aside, read = filtered + missing + used."""

    site: str
    read: int
    filtered: int
    missing: int
    used: int
    missing_by: dict[str, int] = field(hash=False)  # a row may lack several columns
    set_aside: str = ""  # the reason, if none of its rows is used whatever they hold

    @property
    def left_out(self) -> str:
        """The causes, in words."""
        columns = ", ".join(f"{column} {count}" for column, count in self.missing_by.items() if count)
        causes = [
            f"{self.filtered} by the filter" if self.filtered else "",
            f"{self.missing} incomplete ({columns})" if self.missing else "",
            "set aside" if self.set_aside else "",
        ]
        return "; ".join(filter(None, causes))


def check_losses(flows: Sequence[Flow], study: Study) -> None:
    """Refuse a study with no rows, or one that missing values have turned into a study of other patients."""
    used, missing = sum(flow.used for flow in flows), sum(flow.missing for flow in flows)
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
    emptied = [flow for flow in flows if not flow.used and flow.missing >= NOTABLE_SITE]
    lost = f"every row of {listing([flow.site for flow in emptied])}"
    if missing > used:
        raise InputError(
            f"missing values would drop {missing:,} of {used + missing:,} rows ({_causes(flows)})"
            f"{', including ' + lost if emptied else ''}, which makes this another study. "
            f"If the model can do without those columns, take them out; "
            f"if the complete rows are the study that you want, add --accept {ROW_LOSS}"
        )
    if emptied:
        raise InputError(
            f"missing values would drop {lost} ({_causes(emptied)}), which makes this another study. "
            f"If the model can do without the column, take it out; "
            f"if the study can do without those rows, add --accept {ROW_LOSS}"
        )


def _causes(flows: Sequence[Flow]) -> str:
    causes = sum((Counter(flow.missing_by) for flow in flows), Counter[str]())
    return listing([f"{name} is missing in {count:,}" for name, count in causes.most_common()])


def listing(items: Sequence[str], most: int = 6) -> str:
    """`a, b and c`, cut short where it would be long."""
    comma = "; " if any(", " in item for item in items) else ", "
    if len(items) > most:
        return f"{comma.join(items[:most])} and {len(items) - most:,} more"
    return " and ".join(filter(None, [comma.join(items[:-1]), *items[-1:]]))
