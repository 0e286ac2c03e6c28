"""The task of the recipe `openclaw`: an outside agent whose user never gives a score, but says what they think."""

from typing import Any

from sparring.core.seeding import derive

_THANKS, _COMPLAINT = "Thanks.", "Too long. Answer with just the number."


def questions(seed: int) -> dict[str, str]:
    first, second, third, fourth = (2 + derive(seed, place) % 8 for place in range(4))
    return {"first": f"What is {first} plus {second}?", "second": f"What is {third} plus {fourth}?"}


def chat(client: Any, first: str, second: str) -> float:
    """Asks two questions, and comments on the first answer. Its reward, the share of brief ones, is only evaluated."""

    def ask(messages: list[dict[str, str]]) -> str:
        return client.chat.completions.create(model="any", messages=messages).choices[0].message.content or ""

    opening = [{"role": "user", "content": first}]
    answer = ask(opening)
    comment = _THANKS if _is_brief(answer) else _COMPLAINT
    said = [{"role": "assistant", "content": answer}, {"role": "user", "content": f"{comment}\n{second}"}]
    return (_is_brief(answer) + _is_brief(ask(opening + said))) / 2


def judge(next_observation: str) -> tuple[int, str | None]:
    """Reads the user's comment. A complaint is also the hint."""
    comment = next_observation.partition("\n")[0]
    return (1, None) if comment == _THANKS else (-1, comment)


def _is_brief(answer: str) -> bool:
    return len(answer.split()) == 1
