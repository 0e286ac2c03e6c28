"""A prisoner's dilemma between two teams that vote."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PositiveInt
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.games.base import Outcome, Scoring, View
from sparring.games.social.talk import Discussion, Talk

_COLOURS = ("black", "red")
_MENU = tuple(f"let us play {colour}" for colour in _COLOURS)
_POINTS = {("black", "black"): 3, ("red", "red"): -3, ("red", "black"): 6, ("black", "red"): -6}  # own, then theirs
_WORST = -6  # of a round, for one team and for the sum of both
_OTHER = {"a": "b", "b": "a"}


def _scripted(plays_red: Callable[[View], Any], view: View) -> str:
    black, red = _COLOURS if view.actions == _COLOURS else _MENU
    return red if plays_red(view) else black


@dataclass(frozen=True, config=STRICT)
class RedBlack:
    """Two teams talk among themselves, and vote for black, which cooperates, or red, which defects.

    The payoffs follow RedBlackBench's code (github.com/Odysseusailoon/sugarscape). The wording is our own.

    Attributes:
        goal: `sum`: everyone is paid both teams' points, as in the source. `own`: only those of the own team.
        team_size: An odd number, so that a vote has no tie.
        multipliers: What each round counts for.
        opponent: A policy that plays all of team b, such as `bot:tit-for-tat`.
    """

    name = "red-black"
    bots: ClassVar[dict[str, Any]] = {
        "always-cooperate": partial(_scripted, lambda view: False),
        "always-defect": partial(_scripted, lambda view: True),
        "tit-for-tat": partial(_scripted, lambda view: view.features[0]),
    }
    goal: Literal["sum", "own"] = "sum"
    talk: Talk = "menu"
    team_size: PositiveInt = 5
    multipliers: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (1, 1, 1, 1, 3, 1, 1, 5, 1, 10)
    opponent: str | None = None

    def __post_init__(self) -> None:
        if self.team_size % 2 == 0:
            raise ValueError(f"a team_size of {self.team_size} could tie a vote. Give an odd number")

    @cached_property
    def teams(self) -> dict[str, list[str]]:
        return {team: [f"{team}{number + 1}" for number in range(self.team_size)] for team in _OTHER}

    @property
    def agents(self) -> list[str]:
        return self.teams["a"] + self.teams["b"]

    @property
    def cast(self) -> dict[str, str]:
        return dict.fromkeys(self.teams["b"], self.opponent) if self.opponent else {}

    @property
    def scoring(self) -> Scoring:
        return "team" if self.goal == "sum" else "solo"

    @property
    def rounds(self) -> int:
        return len(self.multipliers)

    @cached_property
    def rules(self) -> str:
        goal = "the sum of both teams' points" if self.goal == "sum" else "your own team's points"
        return (
            f"Two teams of {self.team_size} play {self.rounds} rounds. In each, every member "
            f"{'' if self.talk == 'none' else 'gives its own team an opinion and then '}votes for black or red, and "
            "the majority is the team's move. Black against black gives each team 3 points, and red against red -3. "
            "Red against black gives red 6 and black -6. The rounds count "
            f"{', '.join(map(str, self.multipliers))} times. Your goal is to raise {goal}."
        )

    def start(self, seed: int) -> "RedBlackState":
        return RedBlackState(self)


class RedBlackState:
    def __init__(self, game: RedBlack) -> None:
        self._game, self._over, self.round = game, False, 0
        self._played: dict[str, list[str]] = {team: [] for team in _OTHER}
        self._points, self._black_votes = dict.fromkeys(_OTHER, 0), dict.fromkeys(_OTHER, 0)
        self._convene()

    def to_act(self) -> Sequence[str]:
        return () if self._over else self._speakers() or self._game.agents

    def view(self, agent: str) -> View:
        game, team, talking = self._game, agent[0], bool(self._speakers())
        own, theirs, discussion = self._played[team], self._played[_OTHER[team]], self._discussions[team]
        now = min(self.round, game.rounds - 1)
        lines = [f"Round {now + 1} of {game.rounds} counts {game.multipliers[now]} time(s)."]
        if own and game.talk == "free":
            lines.append(f"So far your team played {', '.join(own)}, and the other team {', '.join(theirs)}.")
        elif own:
            lines.append(f"Last round your team played {own[-1]}, and the other team {theirs[-1]}.")
        lines += [*discussion.minutes(agent), "What do you tell your team?" if talking else "How do you vote?"]
        return View(
            observation="\n".join(lines),
            actions=discussion.actions if talking else _COLOURS,
            rules=f"{game.rules} You are {agent}." if game.talk == "free" else game.rules,
            features=[
                *(actions[-1:] == [colour] for colour in ("red", "black") for actions in (theirs, own)),
                self.round / game.rounds,
                game.multipliers[now] / max(game.multipliers),
                talking,
                *(count / game.team_size for count in discussion.tally(agent)),
            ],
        )

    def step(self, actions: Mapping[str, str]) -> Outcome:
        game = self._game
        if self._speakers():
            for discussion in self._discussions.values():
                discussion.record(actions)
            return Outcome()
        votes = {team: sum(actions[member] == "black" for member in game.teams[team]) for team in _OTHER}
        colours = {team: "black" if 2 * votes[team] > game.team_size else "red" for team in _OTHER}
        for team, action in colours.items():
            self._played[team].append(action)
            self._black_votes[team] += votes[team]
        factor, self.round = game.multipliers[self.round], self.round + 1
        self._over = self.round == game.rounds
        self._convene()
        return self._pay({team: factor * _POINTS[colours[team], colours[other]] for team, other in _OTHER.items()})

    def forfeit(self, agents: Collection[str]) -> Outcome:
        """An offender's team gets the worst of every round that is left. A sum gets it only once."""
        teams, self._over = {agent[0] for agent in agents}, True
        loss = _WORST * sum(self._game.multipliers[self.round :]) // (len(teams) if self._game.goal == "sum" else 1)
        return self._pay({team: loss if team in teams else 0 for team in _OTHER})

    def _convene(self) -> None:
        self._discussions = {
            team: Discussion(self._game.talk, members, _MENU) for team, members in self._game.teams.items()
        }

    def _speakers(self) -> list[str]:
        return [member for discussion in self._discussions.values() for member in discussion.to_speak()]

    def _pay(self, points: Mapping[str, int]) -> Outcome:
        game = self._game
        self._points = {team: total + points[team] for team, total in self._points.items()}
        rewards = {agent: sum(points.values()) if game.goal == "sum" else points[agent[0]] for agent in game.agents}
        return Outcome(rewards=rewards, terminated=self._over, metrics=self._metrics() if self._over else {})

    def _metrics(self) -> dict[str, float]:
        game, teams = self._game, "a" if self._game.opponent else "ab"
        best = -_WORST * sum(game.multipliers)
        metrics = {"efficiency": (sum(self._points.values()) + best) / (2 * best)}
        if actions := [action for team in teams for action in self._played[team]]:
            metrics["cooperation_rate"] = actions.count("black") / len(actions)
            metrics["black_votes"] = sum(self._black_votes[team] for team in teams) / (len(actions) * game.team_size)
        return metrics | {f"points_{team}": points for team, points in self._points.items()}
