"""A site's record of every column that has been summed over its patients, on its own disk."""

from __future__ import annotations

import copy
import hmac
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedkeel import storage
from fedkeel.errors import InputError
from fedkeel.exchange import wire
from fedkeel.tables.files import Sheet
from fedkeel.tables.guard.identity import Patients

FORMAT = 1
COMMON = ""
"""In place of a variable, for columns against which a model has summed everything."""


class Summed(NamedTuple):
    """Columns over which sums have been released. Each site holds its own patients' part."""

    request: str
    """A digest that is the same at every site."""
    variable: str
    """The one column of the table that was summed against them, or `COMMON`."""
    label: str
    """The request, in the analyst's words."""
    terms: list[str]
    patients: np.ndarray
    values: np.ndarray
    """A row for each of `patients`. The others' values are zero."""
    apart: dict[str, np.ndarray]
    """The patients of each hospital whose own sums were released."""

    def only(self, columns: np.ndarray) -> Summed:
        return self._replace(terms=[self.terms[j] for j in columns], values=self.values[:, columns])


class Release(NamedTuple):
    summed: list[Summed]
    excluded: list[str]
    """The hospitals, of any site, that were left out by name."""
    selection: str = ""
    """Names the study's choice of rows."""
    withheld: np.ndarray = np.zeros(0, np.intp)


class ReleaseMemory:
    """It is as sensitive as the table. Nothing but deleting `folder` clears it."""

    def __init__(self, folder: Path, secret: bytes) -> None:
        self.folder, self.secret, self._lasting = folder, secret, True
        folder.mkdir(mode=0o700, exist_ok=True)
        stored = map(self._read, sorted(folder.glob("release-*")))
        self.releases = [
            Release(**each)._replace(summed=[Summed(**p) for p in each["summed"]]) for each in stored
        ]
        known = folder / "patients"
        none = Patients([], np.zeros((0, 0), np.uint64))
        self.patients = Patients(**self._read(known)) if known.exists() or self.releases else none
        self._saved = self.patients
        self._numbers: tuple[Sheet | None, np.ndarray] = None, np.zeros(0, np.intp)

    def __len__(self) -> int:
        """The patients that the file has ever held."""
        return len(self.patients.cells)

    def numbers(self, sheet: Sheet) -> np.ndarray:
        """The patient of each row."""
        if self._numbers[0] is not sheet:
            self.patients, numbers = self.patients.updated(Patients.of(sheet.frame))
            self._numbers = sheet, numbers
        return self._numbers[1]

    def draft(self) -> ReleaseMemory:
        """A copy for a dry run, which writes nothing."""
        draft = copy.copy(self)
        draft.releases, draft._lasting = list(self.releases), False
        return draft

    def add(self, release: Release) -> None:
        """On the disk before anything is sent."""
        if self._saved is not self.patients:
            self._write("patients", self.patients._asdict())
            self._saved = self.patients
        summed = [part._asdict() for part in release.summed]
        self._write(f"release-{len(self.releases):08d}", release._asdict() | {"summed": summed})
        self.releases.append(release)

    def keyed(self, content: bytes) -> bytes:
        """A hash that nobody else can make."""
        return hmac.digest(self.secret, content, "sha256")

    def lots(self) -> np.ndarray:
        """A secret, lasting number between 0 and 1 for each patient."""
        return np.random.default_rng(int.from_bytes(self.keyed(b"lots"))).random(len(self))

    def _write(self, name: str, content: dict[str, Any]) -> None:
        if self._lasting:
            storage.write(self.folder / name, wire.encode((FORMAT, content)), private=True)

    def _read(self, path: Path) -> dict[str, Any]:
        try:
            version, content = wire.decode(path.read_bytes())
        except (wire.WireError, FileNotFoundError):
            version = None
        if version != FORMAT:
            raise InputError(f"{path}, of the record of released sums, is damaged or of a later version")
        return content
