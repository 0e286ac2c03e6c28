"""Policies that play only in the process that the user started, and never on a worker."""

import os

ON_WORKER = "SPARRING_WORKER"  # in the environment, so that a game's own threads and processes know it too
API = "an API model has its key, its cache and its limits here"
NETWORK = "a small network plays them, whose numbers would round differently in smaller batches"
PERSON = "a person, or a policy that learns between episodes, takes them one by one"


class Homebound(BaseException):
    """This work cannot be done on a worker, for the reason given. It is no Exception, which a game might swallow."""


def stay_home(reason: str) -> None:
    if os.environ.get(ON_WORKER):
        raise Homebound(reason)
