"""The errors that fedkeel raises on purpose."""

from collections.abc import Iterable, Mapping, Sequence

MOST_NAMED = 6


class InputError(ValueError):
    """Bad usage or input. The message names the place, the cause and the cure."""


class Unanswered(InputError):
    """Real sites refused a request or did not answer it. This says nothing about the model."""


def _by_text(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """The sites that gave each text. Those of a secure sum mostly speak with one voice."""
    sites: dict[str, list[str]] = {}
    for site, text in pairs:
        sites.setdefault(text, []).append(site)
    return sites


def _named(sites: Sequence[str]) -> str:
    if len(sites) > MOST_NAMED:
        return f"sites {', '.join(sites[:MOST_NAMED])} and {len(sites) - MOST_NAMED} more"
    return f"site{'s' * (len(sites) > 1)} {', '.join(sites)}"


class Absent(Unanswered):
    """Sites that a result needs gave no answer. `causes` has the cause for each."""

    def __init__(self, causes: Mapping[str, str], consequence: str) -> None:
        lines = (f"{_named(sites)}: {cause}\n" for cause, sites in _by_text(causes.items()).items())
        super().__init__("".join(lines) + consequence)
        self.causes, self.consequence = dict(causes), consequence


class Refused(Unanswered):
    """Sites declined a request under their own rules. `reasons` lists each one's."""

    def __init__(self, reasons: Mapping[str, Sequence[str]]) -> None:
        pairs = ((site, reason) for site, listed in reasons.items() for reason in listed)
        self.causes = list(by_reason := _by_text(pairs))
        """The different reasons."""
        lines = [
            f"{_named(sites)} refuse{'s' * (len(sites) == 1)}: {text}" for text, sites in by_reason.items()
        ]
        super().__init__(
            "\n".join(lines) + "\nThere is no result. --dry-run tries a request and spends nothing."
        )
        self.reasons = {site: list(listed) for site, listed in reasons.items()}


class NonFiniteReply(ArithmeticError):
    """A site replied with NaN or infinity. The exchange is on the ledger and changed nothing else."""

    def __init__(self, site: str | None, cause: str = "") -> None:
        """A secure sum does not show the site, and gives a `cause` instead."""
        super().__init__(cause or f"site {site} replied with a value that is not finite")
        self.site = site
