from typing import Any

from sparring import catalogue
from sparring.errors import unknown
from sparring.games.interface import name_of
from sparring.policies.function import as_policy


class Bot:
    """One of a game's own scripted players, as in bot:solver."""

    def __init__(self, bot: str, *, game: Any) -> None:
        bots = getattr(game, "bots", {})
        if bot not in bots:
            raise unknown(f"bot for {name_of(game)},", bot, bots)
        self.bot, self._policy = bot, as_policy(catalogue.build("policy", bots[bot], game=game), f"bot:{bot}")

    def __getattr__(self, name: str) -> Any:
        """It offers whatever the player does: `act`, and perhaps `probabilities`."""
        return getattr(object.__getattribute__(self, "_policy"), name)
