from sparring.play.executor import Progress, spread  # noqa: F401
