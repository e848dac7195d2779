"""The flags that choose a method and how long it runs, shared by the commands that run one."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

import fedkeel
from fedkeel.errors import InputError

if TYPE_CHECKING:
    from fedkeel.methods.base import Method
    from fedkeel.methods.compression.compressors import Compressor

METHODS = {
    "auto": "Auto",
    "newton": "Newton",
    "lbfgs": "LBFGS",
    "gd": "GradientDescent",
    "sgd": "MinibatchSGD",
    "fedavg": "FedAvg",
    "fedprox": "FedProx",
    "scaffold": "Scaffold",
    "triggered": "TriggeredScaffold",
    "selection": "ClientSelection",
    "fedavgm": "FedAvgM",
    "fedadam": "FedAdam",
    "fedyogi": "FedYogi",
    "fedadagrad": "FedAdagrad",
    "fednova": "FedNova",
    "private": "PrivateSGD",
    "fedmedian": "FedMedian",
    "fedtrimmedmean": "FedTrimmedMean",
    "ditto": "Ditto",
}


@Parameter(name="*", group="Method")
@dataclass(frozen=True, kw_only=True)
class MethodOptions:
    method: Annotated[str | None, Parameter(help=f"One of {', '.join(METHODS)}.")] = None
    step: float | None = None
    """The local step; for a table, on the scale of standardised columns."""
    local_steps: int | None = None
    """Local steps per round; for auto and triggered, their cap."""
    local_epochs: int | None = None
    """Passes over a site's rows per round, in place of --local-steps."""
    batch_size: int | None = None
    """Rows per local step; exact gradients by default."""
    controls: Literal["path", "lagged", "fresh"] | None = None
    """The timing of SCAFFOLD's controls; path by default."""
    control_batch_size: int | None = None
    """Rows behind a lagged or fresh control; all by default."""
    mu: float | None = None
    """The weight of the proximal term; in ditto, of the pull on each site's own model."""
    trim: float | None = None
    """The share of the sites that fedtrimmedmean cuts at each end; 0.1 by default."""
    server_step: float | None = None
    """The factor on the sites' mean change."""
    server_momentum: float | None = None
    """The server's momentum in fedavgm; 0.9 by default."""
    beta1: Annotated[float | None, Parameter(name="--beta1")] = None
    """The decay of the first moment in fedadam, fedyogi and fedadagrad; 0.9 by default."""
    beta2: Annotated[float | None, Parameter(name="--beta2")] = None
    """The decay of the second moment in fedadam and fedyogi; 0.99 by default."""
    tau: float | None = None
    """What those three add to the root of the second moment; 0.001 by default."""
    local_optimizer: Literal["sgd", "adam", "adamw"] | None = None
    """What takes the local steps; sgd by default. Its state restarts in each round."""
    momentum: float | None = None
    """Local momentum; for adam and adamw, the decay of the first moment."""
    weight_decay: float | None = None
    """Local weight decay."""
    clip: float | None = None
    """The greatest length of a local gradient; in private, of one row's."""
    sampling_rate: float | None = None
    """In private, the chance of each row to be in a round."""

    def build(self, default: str | None = None) -> "Method | None":
        """The method that the flags name, or `default`; None if there is neither."""
        given = {name: value for name, value in vars(self).items() if value is not None}
        name = given.pop("method", default)
        if name is None:
            if given:
                raise InputError(
                    f"{flag(next(iter(given)))} needs a method: add one such as --method scaffold"
                )
            return None
        kind = method_class(name)
        settings = {field.name: field for field in dataclasses.fields(kind) if field.init}
        for setting in given:
            if setting not in settings:
                raise InputError(f"{name} does not take {flag(setting)}")
        for setting, field in settings.items():
            if field.default is dataclasses.MISSING and setting not in given:
                raise InputError(f"{name} needs {flag(setting)}")
        return kind(**given)


@Parameter(name="*", group="Run")
@dataclass(frozen=True, kw_only=True)
class RunOptions:
    rounds: int | None = None
    """The most rounds to take."""
    clients_per_round: int | None = None
    """How many sites are sampled in each round; all by default."""
    seed: int | None = None
    """Fixes the sampled sites and the batches; 0 by default."""
    checkpoint: Path | None = None
    """A folder to save in as the run goes. The same command continues from it."""
    checkpoint_every: int | None = None
    """Rounds between saves; by default they are spaced by time."""

    def keywords(self) -> dict[str, Any]:
        """The flags that were given, as keywords of `fk.run`."""
        return {name: value for name, value in vars(self).items() if value is not None}


@Parameter(name="*", group="Compression")
@dataclass(frozen=True, kw_only=True)
class CompressionOptions:
    compression: Literal["lowrank", "quantize"] | None = None
    """Send each update as factors of low rank, or rounded to a few bits."""
    rank: int | None = None
    """For lowrank; 4 by default."""
    bits: int | None = None
    """For each value that is sent, from 2 to 16; 8 by default."""

    def build(self) -> "Compressor | None":
        given = {name: value for name, value in vars(self).items() if value is not None}
        name = given.pop("compression", None)
        if name != "lowrank" and "rank" in given:
            raise InputError("--rank needs --compression lowrank")
        if name is None and given:
            raise InputError("--bits needs --compression lowrank or --compression quantize")
        return name and {"lowrank": fedkeel.LowRank, "quantize": fedkeel.Quantize}[name](**given)


def method_class(name: str) -> Any:
    if name.lower() not in METHODS:
        raise InputError(f"there is no method {name!r}; choose from {', '.join(METHODS)}")
    return getattr(fedkeel, METHODS[name.lower()])


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")
