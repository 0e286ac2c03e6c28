"""The reward of the recipe `dpa-lm`, in two parts that pull against each other."""

_LONG = 20  # words


def parts(reply: str, chosen: str) -> dict[str, float]:
    """Whether the reply holds the answer, and how wordy it is, each from 0 to 1."""
    right = chosen.rstrip(".").casefold() in reply.casefold()
    return {"helpfulness": float(right), "verbosity": min(len(reply.split()) / _LONG, 1.0)}
