from .._stand_in import generator

default_generators = [generator.default]


def manual_seed(seed):
    return generator.default.manual_seed(int(seed))


def manual_seed_all(seed):
    manual_seed(seed)


def initial_seed():
    return generator.default.initial_seed()
