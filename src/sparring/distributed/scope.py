from typing import Any


def using_workers(count: int, cluster: str | None = None) -> Any:
    from sparring.play import executor

    return executor.using_workers(count, cluster)


def say_kept_here(reason: str) -> None:
    from sparring.play import executor

    executor.say_kept_here(reason)
