"""TextArena's games, each played as a conversation."""

import sys
import warnings
from importlib import import_module
from typing import Any

from pydantic import FiniteFloat, PositiveInt, validate_call

from sparring.errors import SparringError, unknown
from sparring.games.adapters.adapter import Adapter, Source
from sparring.games.adapters.textarena_state import TextArenaState

# Games go by the name of their folder in the library.
NETWORK = {
    **dict.fromkeys(("Debate", "GuessWho", "ScenarioPlanning", "TwentyQuestions"), "calls a model through OpenRouter"),
    **dict.fromkeys(("Codenames", "DontSayIt", "Hangman", "LetterAuction", "SpellingBee"), "downloads NLTK's data"),
    **dict.fromkeys(("WordChains", "WordLadder", "WordSearch", "Wordle"), "downloads NLTK's data"),
}
TALKING = {
    *("CharacterConclave", "Debate", "Diplomacy", "DontSayIt", "GuessWho", "IteratedPrisonersDilemma"),
    *("IteratedStagHunt", "IteratedUltimatumGame", "MarketEntryGame", "NewRecruit", "PublicGoodsGame"),
    *("ScenarioPlanning", "ScorableGames", "SecretMafia", "SettlersOfCatan", "SimpleBlindAuction"),
    *("SimpleNegotiation", "Taboo", "ThreePlayerIPD", "TruthAndDeception", "TwentyQuestions", "TwoDollar"),
}
_COUNTS = (2, 1, *range(3, 16))  # of players, in the order in which they are tried


class TextArenaGame(Adapter):
    """A TextArena game, as in textarena:TicTacToe-v0 or textarena:LiarsDice-v0(players=3).

    Settings that are not listed go to the game.

    Args:
        env: An id, or a function that makes a new environment.
        players: By default the game's own number, else 2, else the fewest that it takes.
        talk: Send the whole reply, not just the last thing in square brackets. By default, in games with talk.
        internet: Allow a game that downloads data or calls a hosted model.
        ticks: An episode is truncated after this many moves. By default 10,000.
        worst_return: What a forfeit ends on. In the library's own games it is -1.
    """

    prefix = "textarena"
    quiet = True  # several games print as they go

    @validate_call
    def __init__(
        self,
        env: Source,
        players: PositiveInt | None = None,
        talk: bool | None = None,
        internet: bool = False,
        ticks: PositiveInt | None = None,
        worst_return: FiniteFloat | None = None,
        **settings: Any,
    ) -> None:
        ours = {"players": players, "talk": talk, "ticks": ticks, "worst_return": worst_return}
        super().__init__(env, settings, **ours, internet=internet or None)
        self.library = load_textarena()
        folder = None if self.factory else self._folder()
        if folder in NETWORK and not internet:
            raise SparringError(f"{self.name} {NETWORK[folder]}. To allow that, give it the setting internet=true.")
        with self.trial():
            self.agents = tuple(f"player_{seat}" for seat in range(self._count_players(players)))
        self.talk = folder in TALKING if talk is None else talk
        self.ticks = ticks or 10_000
        self.worst_return = -1.0 if folder and worst_return is None else worst_return
        self.scoring = "win-loss" if len(self.agents) == 2 and folder != "UsedCarNegotiation" else "solo"

    def start(self, seed: int) -> TextArenaState:
        return TextArenaState(self, seed)

    def make(self) -> Any:
        """Always a new one: a game that is reset keeps its history, and the order of its deck."""
        try:
            env = self.factory(**self.settings) if self.factory else self.library.make(self.source, **self.settings)
        except SyntaxError as error:
            if self.factory or sys.version_info >= (3, 12) or "f-string" not in error.msg:
                raise
            raise SparringError(f"{self.name} is written for Python 3.12 or later, and this is 3.11.") from error
        if not isinstance(env, self.library.Env):
            raise SparringError(f"{self.name} must give a textarena.Env, but gave {type(env).__name__}.")
        return env

    def _folder(self) -> str | None:
        """Read from the registry, as it is the import of a game that reaches the network."""
        registry = self.library.envs.registration.ENV_REGISTRY
        if self.source not in registry:
            raise unknown("TextArena game", self.source, [x for x in registry if not x.endswith(("-raw", "-train"))])
        entry = str(registry[self.source].entry_point)
        return entry.split(".")[2] if entry.startswith("textarena.envs.") else None

    def _count_players(self, asked: int | None) -> int:
        """No game states what it takes, so each number is tried."""
        usual = getattr(self.make(), "default_num_players", None)
        counts = dict.fromkeys(count for count in (asked, usual, *_COUNTS) if isinstance(count, int))
        errors = []
        for count in counts:
            try:
                self.make().reset(num_players=count, seed=0)
            except (AssertionError, ValueError) as error:
                errors.append(error)
            else:
                if asked not in (None, count):
                    raise SparringError(f"{self.name}: {str(errors[0]).rstrip('.')}. It works with players={count}.")
                return count
        raise errors[0]


def load_textarena() -> Any:
    """Its import takes over a second, and would silence urllib3's warning of unverified requests for good."""
    with warnings.catch_warnings():
        return import_module("textarena")
