"""Threads that stop together, so that none trains on after an error or Ctrl-C has ended a run."""

import contextlib
import threading
from collections.abc import Iterator

_member = threading.local()


class Stopped(BaseException):
    """Not an `Exception`, so that no code of the user's catches it."""


class Crew:
    def __init__(self) -> None:
        self.errors: list[BaseException] = []
        self._idle, self._working = threading.Condition(), 0

    @contextlib.contextmanager
    def leading(self) -> Iterator[None]:
        """Around all of the work. It raises the first error, once every member has stopped."""
        try:
            yield
            return
        except BaseException as error:
            self.errors.append(error)
        with self._idle:
            self._idle.wait_for(lambda: not self._working)
        raise self.errors[0]

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Around one thread's part of it."""
        with self._idle:
            self._working += 1
        _member.errors = self.errors
        try:
            stop_if_told()
            yield
        except BaseException as error:
            self.errors.append(error)
            raise
        finally:
            _member.errors = ()
            with self._idle:
                self._working -= 1
                self._idle.notify()


def stop_if_told() -> None:
    if getattr(_member, "errors", ()):
        raise Stopped
