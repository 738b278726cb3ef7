from .._stand_in import card


def is_lazy():
    return card.LAZY
