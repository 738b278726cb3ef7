from collections import Counter
from contextlib import contextmanager

from .._stand_in import card


class CpuFallbackMetric:
    def __init__(self, name):
        if name != "cpu_fallback":
            raise KeyError(name)
        self.before = Counter()

    def reset(self):
        self.before = Counter(card.state.fallbacks)

    def stats(self):
        ops = Counter(card.state.fallbacks) - self.before
        return [("TotalNumber", ops.total()), ("FallbackOps", dict(ops))]


_GLOBAL = {"cpu_fallback": CpuFallbackMetric("cpu_fallback")}


def metric_global(name):
    return _GLOBAL.get(name)


@contextmanager
def metric_localcontext(name):
    metric = CpuFallbackMetric(name)
    metric.reset()
    yield metric
