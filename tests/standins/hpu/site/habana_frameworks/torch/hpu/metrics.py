from collections import Counter

from .._stand_in import card


class CpuFallbackMetric:
    def __init__(self):
        self.before = Counter()

    def reset(self):
        self.before = Counter(card.state.fallbacks)

    def stats(self):
        ops = Counter(card.state.fallbacks) - self.before
        return [("TotalNumber", ops.total()), ("FallbackOps", dict(ops))]


_GLOBAL = {"cpu_fallback": CpuFallbackMetric()}


def metric_global(name):
    return _GLOBAL.get(name)
