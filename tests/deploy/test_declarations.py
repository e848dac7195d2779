"""A task that sums at a model's parameters declares them, or the guard could not judge their steepness."""

import inspect

import numpy as np
from deploy.hospitals import table

import fedkeel as fk
from fedkeel.engines.federation import Federation, SourceTask
from fedkeel.exchange.task import task_and_name

NAMES = {"params", "fits", "lines", "points"}
EXEMPT = {
    "AskLosses",  # it looks far ahead on purpose, and no result holds more than its verdict of separation
    "SquareInfluences",  # its points are times
    "EachRisk",  # it declares that it shows rows
    "AskEffects",  # it is asked only for a site's own figures, and passes on the declaration of AskMixed
    "Scoring",  # a base
}


def table_tasks(base=SourceTask):
    for kind in base.__subclasses__():
        yield from [kind] * kind.__module__.startswith("fedkeel.tables")
        yield from table_tasks(kind)


def takes_parameters(kind):
    clients = [getattr(kind, name) for name in dir(kind) if name.startswith("client")]
    names = {name for each in (kind, *clients) for name in inspect.signature(each).parameters}
    return bool(NAMES & names)


def test_every_table_task_that_takes_parameters_declares_them(monkeypatch):
    declared, ask = set(), Federation.ask

    def watched(self, client, *message):
        task = task_and_name(client)[0]
        disclosure = task.disclosure(*message)
        if disclosure.shows_rows or (disclosure.recipe and np.size(disclosure.models)):
            declared.add(type(task).__name__)
        return ask(self, client, *message)

    monkeypatch.setattr(Federation, "ask", watched)
    sites = [table(80, seed) for seed in range(3)]
    saved = fk.fit("died ~ age + sex", sites, firth=True)
    fk.fit("died ~ age + sex", sites, effect="sex")
    fk.fit("died ~ sex", sites, propensity="sex ~ age")
    fk.fit("days ~ age + (1 | site)", sites)
    fk.fit("Surv(days, died) ~ age", sites, test_hazards=True, risk_at=[20])
    fk.fit("Surv(days, died) ~ age", sites, shared_baseline=True)
    saved.validate(sites)
    monkeypatch.setattr(Federation, "engine", "flower")  # for the tasks that only real sites are asked
    saved.validate(sites)
    expected = {kind.__name__ for kind in table_tasks() if takes_parameters(kind)} - EXEMPT
    assert len(expected) >= 10
    assert expected <= declared
