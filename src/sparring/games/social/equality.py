from collections.abc import Sequence


def gini(values: Sequence[float]) -> float:
    """The mean gap between two values over twice their mean: 0 if all are equal, and also if the mean is 0."""
    total = sum(values)
    return sum(abs(x - y) for x in values for y in values) / (2 * len(values) * total) if total else 0.0
