"""TextArena's games, each played as a conversation."""

import json
import sys
import warnings
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from importlib import import_module
from numbers import Real
from typing import Any

from pydantic import FiniteFloat, PositiveInt, validate_call

from sparring.core.errors import SparringError, unknown
from sparring.games.adapters.base import Adapter, AdapterState, Source
from sparring.games.base import Outcome, View
from sparring.games.messages import Message

_REJECTIONS = 10  # in a row, for each agent
_RULES = {
    False: "You may think first. End your reply with your move in square brackets.",
    True: "The game gets your whole reply, and may show it to other players.",
}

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


class TextArenaState(AdapterState):
    """One episode. It reads each agent's queue of messages, as the library's wrappers repeat or hide some."""

    game: "TextArenaGame"

    def __init__(self, game: "TextArenaGame", seed: int) -> None:
        self._chats: dict[str, list[Message]] = {agent: [] for agent in game.agents}
        self._news: dict[str, list[str]] = {agent: [] for agent in game.agents}
        self._rejected = dict.fromkeys(game.agents, 0)
        self._in_a_row = 0
        super().__init__(game, seed)

    def reset(self, seed: int) -> None:
        self.env.reset(num_players=len(self.game.agents), seed=seed)
        self._reject = getattr(self.env.state, "set_invalid_move", None)
        self.env.state.set_invalid_move = self._count_rejection  # the library keeps no count
        self._collect()
        self._ask()

    def view(self, agent: str) -> View:
        chat = self._chats[agent]
        latest = next((message.content for message in reversed(chat) if message.role == "user"), "")
        return View(observation=latest, rules=_RULES[self.game.talk], messages=chat)

    def advance(self, actions: Mapping[str, str]) -> Outcome:
        [(agent, reply)] = actions.items()
        action, rejected = reply if self.game.talk else last_bracketed(reply), self._rejected[agent]
        self._chats[agent].append(Message("assistant", action))
        done, _ = self.env.step(action=action)
        # The game passes on even an action that it rejects, which may be a reply's private thoughts.
        self._collect(spoken=self.game.talk or self._rejected[agent] == rejected)
        self._in_a_row = self._in_a_row + 1 if self._rejected[agent] > rejected else 0
        if not done:
            if stuck := self._stuck():
                return super().forfeit(stuck)
            self._ask()
            return Outcome(metrics=self._metrics())
        rewards, details = self.env.close()
        players = range(len(self.game.agents))
        if not isinstance(rewards, Mapping) or not all(isinstance(rewards.get(player), Real) for player in players):
            raise ValueError(f"the game ended with the rewards {rewards!r}, not with a number for each player")
        for player, name in enumerate(self.game.agents):
            self._news[name].append(f"The game is over. {details.get(player, {}).get('reason') or ''}")
        paid = {name: float(rewards[player]) for player, name in enumerate(self.game.agents)}
        return Outcome(rewards=paid, terminated=True, metrics=self._metrics())

    def step(self, actions: Mapping[str, str]) -> Outcome:
        outcome = super().step(actions)
        return outcome if self.acting else self._end(outcome)

    def forfeit(self, agents: Collection[str]) -> Outcome:
        return self._end(super().forfeit(agents))

    def wind_up(self) -> Outcome:
        return self._end(Outcome(truncated=True))

    def close(self) -> None:
        """The library's `close` only reports the result."""

    def _end(self, outcome: Outcome) -> Outcome:
        self.acting = ()
        for agent in self.game.agents:
            if self._news[agent]:
                self._deliver_news(agent)
        return replace(outcome, metrics=self._metrics())

    def _stuck(self) -> Collection[str]:
        """Who must forfeit, as some games never end of themselves once players keep making invalid actions."""
        if len(set(getattr(self.env.state, "elimination_order", ()))) == len(self.game.agents):
            return self.game.agents
        return self.acting if self._in_a_row >= _REJECTIONS * len(self.game.agents) else ()

    def _ask(self) -> None:
        bare = self.env
        while isinstance(bare, self.game.library.Wrapper):
            bare = bare.env
        player, reminders = bare.get_observation()
        self._read_queue(player, reminders)
        self.acting = (self.game.agents[player],)
        self._deliver_news(*self.acting)

    def _deliver_news(self, agent: str) -> None:
        self._chats[agent].append(Message("user", "\n".join(self._news[agent]).strip() or "Your move."))
        self._news[agent] = []

    def _collect(self, *, spoken: bool = True) -> None:
        """Every agent's queue is emptied after each action. Without `spoken`, the action's own words are dropped."""
        queues = self.env.state.observations
        for player in range(len(self.game.agents)):
            self._read_queue(player, queues[player], spoken=spoken)
            queues[player] = []

    def _read_queue(self, player: int, queue: Iterable[tuple[Any, Any, Any]], *, spoken: bool = True) -> None:
        library, names = self.game.library, self.env.state.role_mapping
        for sender, text, kind in queue:
            said = kind == library.ObservationType.PLAYER_ACTION
            if not isinstance(text, str) or (said and (sender == player or not spoken)):
                continue
            if sender not in (player, library.GAME_ID):  # quoted, so that no player can pose as the game
                text = f"{names.get(sender, f'Player {sender}')}: {json.dumps(text, ensure_ascii=False)}"
            self._news[self.game.agents[player]].append(text)

    def _count_rejection(self, *details: Any, **named: Any) -> Any:
        self._rejected[self.acting[0]] += 1
        if len(details) == 2 and isinstance(details[1], str):
            details = details[::-1]  # some games swap the reason and the reward, and would pay a sentence
        return self._reject(*details, **named)  # type: ignore[misc]

    def _metrics(self) -> dict[str, float]:
        each = {f"rejected_moves/{agent}": count for agent, count in self._rejected.items()}
        return {"rejected_moves": sum(each.values()), **(each if len(each) > 1 else {})}


def last_bracketed(reply: str) -> str:
    """The games take the first brackets, in which a reply may only weigh an action. One with none is put in them."""
    end, depth = reply.rfind("]") + 1, 0
    for start in reversed(range(end)):
        depth += (reply[start] == "]") - (reply[start] == "[")
        if depth == 0:
            return reply[start:end]
    opened = reply.rfind("[", 0, end)
    if opened >= 0:  # there are stray closing brackets after the action
        return reply[opened : reply.index("]", opened) + 1]
    return f"[{reply.strip()}]"


class TextArenaGame(Adapter):
    """A TextArena game, as in textarena:TicTacToe-v0 or textarena:LiarsDice-v0(players=3).

    Settings that are not listed go to the game.

    Args:
        env: An id, or a function that makes a new environment.
        players: By default the game's own number, else 2, else the fewest that it takes.
        talk: Send the whole reply, not just the last thing in square brackets. By default, in games with talk.
        internet: Allow a game that downloads data or calls a hosted model.
        ticks: An episode is truncated after this many actions. By default 10,000.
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
            self.agents = tuple(f"player_{player}" for player in range(self._count_players(players)))
        self.talk = folder in TALKING if talk is None else talk
        self.ticks = ticks or 10_000
        self.worst_return = -1.0 if folder and worst_return is None else worst_return
        self.scoring = "win-loss" if len(self.agents) == 2 and folder != "UsedCarNegotiation" else "solo"

    def start(self, seed: int) -> TextArenaState:
        return TextArenaState(self, seed)

    def make(self) -> Any:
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
