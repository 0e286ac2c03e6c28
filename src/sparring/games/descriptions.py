"""A game's values, views and methods, as a message about a fault in it names them."""

from dataclasses import fields

from sparring.errors import definition_of, place_of
from sparring.games.interface import View


def brief(value: object, width: int = 80) -> str:
    text = repr(value)
    return text if len(text) <= width else f"{text[: width - 3]}..."


def contrast(agent: str, first: View, second: View) -> str:
    """Where two views part, or "" if they do not."""
    for name in (part.name for part in fields(View)):
        if (one := getattr(first, name)) != (other := getattr(second, name)):
            texts = [x if isinstance(x, str) else repr(x) for x in (one, other)]
            same = next((i for i, (x, y) in enumerate(zip(*texts, strict=False)) if x != y), min(map(len, texts)))
            start = max(0, same - 30)
            one, other = (brief(("..." if start else "") + text[start:]) for text in texts)
            return f"{agent} saw the {name} {one}, and then {other}"
    return ""


def located(owner: object, method: str) -> str:
    """A method's name with its file and line, as in `key() (nim.py, line 31)`."""
    definition = definition_of(getattr(owner, method))
    return f"{method}() ({place_of(definition)})" if definition else f"{method}()"
