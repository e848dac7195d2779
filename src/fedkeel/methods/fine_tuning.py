"""The local steps that each client takes alone, once a run has ended."""

from dataclasses import asdict, dataclass
from typing import Self

from fedkeel.errors import InputError
from fedkeel.exchange.task import Task
from fedkeel.methods.base import Method, OwnModel
from fedkeel.methods.curvature_step import Pace, measure, step_and_clip
from fedkeel.methods.fedavg import FedAvg
from fedkeel.methods.local_work import LocalWork
from fedkeel.methods.site import Site
from fedkeel.values import check_count, fields, given_fields

CAUTION = Pace(gain=0.25, slack=1.0)  # no guard undoes these steps, and no average follows them


@dataclass(frozen=True, kw_only=True)
class FineTuning(Task):
    """The settings are those of `LocalWork`. Without a step, each client finds one from its curvature."""

    step: float | None
    local_steps: int | None
    local_epochs: int | None
    batch_size: int | None
    local_optimizer: str
    momentum: float | None
    weight_decay: float | None
    clip: float | None

    @classmethod
    def of(cls, asked: int | LocalWork, method: Method) -> Self:
        """`asked` is a number of the method's own local steps, or the whole of their settings."""
        names = [field.name for field in fields(cls)]
        if isinstance(asked, LocalWork):
            if others := [name for name in given_fields(asked) if name not in names]:
                raise InputError(f"fine_tune has no use for {others[0]}; it takes {', '.join(names)}")
            settings = {name: getattr(asked, name) for name in names}
        else:
            check_count("fine_tune, unless it is an fk.LocalWork,", asked)
            work = method.local_work or LocalWork()
            settings = {name: getattr(work, name) for name in names} | {
                "local_steps": asked,
                "local_epochs": None,
            }
        if callable(settings["step"]) or (settings["step"] is None and settings["local_optimizer"] != "sgd"):
            raise InputError(
                "fine-tuning needs a fixed step, as in fine_tune=fk.LocalWork(step=0.01, local_steps=20)"
            )
        step, settings["step"] = settings["step"], 1 if settings["step"] is None else settings["step"]
        FedAvg(**settings)  # for its checks
        settings["step"] = step and float(step)
        return cls(**settings)

    def tuned(self, site: Site, model: OwnModel) -> OwnModel:
        settings, site.buffers = asdict(self), model.buffers
        if self.step is None:
            scale = measure(site, model.params, self.batch_size)[1]
            step, clip = step_and_clip(model.params, scale, scale, CAUTION)
            if not 0 < step < float("inf"):  # the gradient is zero, so there is nothing to gain
                return model
            settings |= {"step": float(step), "clip": self.clip or float(clip)}
        end = FedAvg(**settings).descend(site, model.params).end
        site.new_buffers = None  # they stay here
        return OwnModel(end, site.buffers)
