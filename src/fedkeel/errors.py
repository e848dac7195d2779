"""The errors that fedkeel raises on purpose."""


class InputError(ValueError):
    """Bad usage or input. The message names the place, the cause and the cure."""


class Unanswered(InputError):
    """Real sites refused a request or did not answer it. This says nothing about the model."""


class NonFiniteReply(ArithmeticError):
    """A site replied with NaN or infinity. The exchange is on the ledger and changed nothing else."""

    def __init__(self, site: str | None, cause: str = "") -> None:
        """A secure sum does not show the site, and gives a `cause` instead."""
        super().__init__(cause or f"site {site} replied with a value that is not finite")
        self.site = site
