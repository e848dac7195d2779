"""An engine that treats clients as a network will."""

from fedkeel.engines.eager import EagerEngine, serve
from fedkeel.engines.eager_site import EagerSite
from fedkeel.exchange import wire
from fedkeel.exchange.request import Request
from fedkeel.exchange.task import task_and_name


class NetworkEngine(EagerEngine):
    """Serialises every message and memory, rebuilds each client for each request, and loses a reply."""

    name = "network"

    def answers(self, request, cohort):
        model = self.problem.start
        sent = wire.encode((*task_and_name(request.client), request.message, request.key), model)
        self._deliver(sent, int(cohort[0]), request)  # this reply is lost, and asked for again
        for index in cohort.tolist():
            yield index, wire.decode(self._deliver(sent, index, request), model)

    def _deliver(self, sent, index, request):
        model = self.problem.start
        task, name, message, key = wire.decode(sent, model)
        stored = (
            self.memory.get(index, wire.encode(self.first_memory)) if request.recall else wire.encode(None)
        )
        site = EagerSite(self.problem.subset([index]), 0, key, None, index, self.problem.weights[index])
        answer, memory = serve(site, Request(getattr(task, name), message, key), wire.decode(stored, model))
        if request.remember:
            self.proposed[index] = wire.encode(memory)
        return wire.encode(answer)

    def snapshot(self):
        return [(index, wire.decode(memory, self.problem.start)) for index, memory in super().snapshot()]
