"""The finished runs of a sweep in a folder, so that an interrupted one continues."""

from __future__ import annotations

import os

from fedkeel import storage
from fedkeel.analysis.compare.sweep import SETTINGS, Finished, Sweep
from fedkeel.driver.checkpoint import made_folder
from fedkeel.driver.identity import describe, held_out
from fedkeel.exchange import wire
from fedkeel.problems.arrays import digest

FORMAT = 1


class Saved:
    """One `wire` message a run, named by a digest of the format and of all that decides the run.

    So a changed or extended call reuses the runs that it shares with earlier ones, and no others.
    """

    def __init__(self, folder: str | os.PathLike[str], sweep: Sweep) -> None:
        self.folder = made_folder(folder)
        problem, keywords = sweep.problem, sweep.keywords
        start = problem.model(keywords["start"])
        shared = [FORMAT, problem.fingerprint(), start]
        shared += [getattr(keywords[name], "__qualname__", str(keywords[name])) for name in SETTINGS]
        if dropout := keywords.get("dropout"):  # left out at zero, as in sweeps saved before it existed
            shared.append(f"dropout={dropout}")
        if compression := keywords["compression"]:
            shared.append(f"compression={describe(compression)}")
        whole = digest([*shared, held_out(problem, start, sweep.settings())])
        methods = {id(trial.method): trial.method for trial in sweep.trials}  # seeds share their method
        described = {key: describe(method) for key, method in methods.items()}
        self.paths = [
            self.folder
            / f"run-{digest([whole, described[id(method)], setting, seed, str(sampled)])[:32]}.fedkeel"
            for _, setting, method, seed, sampled in sweep.trials
        ]

    def load(self) -> dict[int, Finished]:
        """The runs that are there, by position. One that was cut short on the disk is run again."""
        found = {}
        for index, path in enumerate(self.paths):
            try:
                found[index] = Finished(**wire.decode(path.read_bytes())["run"])
            except (FileNotFoundError, wire.WireError):
                continue
        return found

    def save(self, index: int, finished: Finished) -> None:
        storage.write(self.paths[index], wire.encode({"format": FORMAT, "run": finished._asdict()}))
