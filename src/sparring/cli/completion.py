"""What the shell offers on Tab. Where nothing matches, it offers files."""

from collections.abc import Callable


def names_of(kind: str) -> Callable[[str], list[str]]:
    def complete(incomplete: str) -> list[str]:
        from sparring import catalogue

        return [name for name in catalogue.public_names(kind) if name.startswith(incomplete)]

    return complete
