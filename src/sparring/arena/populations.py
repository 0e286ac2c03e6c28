"""The `population` command: a policy's mean and worst return against a game's bots, with confidence intervals."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, Unpack

import numpy as np

from sparring.arena.regret import MatrixGame, Predicting, foresight
from sparring.arena.rrps import can_duel, duel
from sparring.core.errors import SparringError, unknown
from sparring.core.seeding import derive
from sparring.games import Game, load_game
from sparring.games.base import GameInfo, name_of, on_split, players_of
from sparring.games.social.repeated import AGENTS
from sparring.play.command import PlayOptions, budget_and_workers, rollout_config_of, takes_play_options
from sparring.play.config import EpisodeSpec, RolloutConfig, each_seating
from sparring.play.executor import Progress
from sparring.play.runner import run
from sparring.play.tabulation import NO_STEPS, Played
from sparring.policies.baselines import Bot
from sparring.policies.loading import NamedPolicy, load_named_policy, load_npcs
from sparring.results import Chart, Result, Rows, columns_of
from sparring.stats import ALPHA, Figure, Span, t_quantile
from sparring.tables import Results, Steps
from sparring.tables.results import cut_notes, returns_chart
from sparring.tables.table import Floats

Games = Sequence[tuple[str, float]]  # against one bot: the policy's seat and its return, in the order of the episodes
_TAIL = ALPHA / 2
_ROWS = 256_000  # decisions that are held in memory at once


class Cells:
    """The statistics of a policy's returns against each bot.

    Each bot counts equally, and against it each seat. The bots are fixed: only the episodes are a sample.
    Every figure is a weighted sum of the means against the bots, or the least of several such sums.
    """

    def __init__(self, games: Mapping[str, Games]) -> None:
        self._games = {bot: sorted(own, key=_seat) for bot, own in games.items()}
        self._means = np.array([_mean(own) for own in games.values()])
        self._counts = np.array([len(own) for own in games.values()])
        self._variances = np.array([_variance(own) for own in games.values()])
        self._each = np.eye(len(games))

    def against(self) -> dict[str, Figure]:
        return {bot: self._sum(weights) for bot, weights in zip(self._games, self._each, strict=True)}

    def mean(self) -> Figure:
        return self._sum(self._each.mean(0))

    def exploitability(self) -> Figure:
        worst = self._least(self._each, self._worst())
        low, high = (None if end is None else 0 - end for end in (worst.high, worst.low))
        return Figure(0 - worst.mean, low, high, worst.samples)  # a plain minus would give -0.0

    def aggregate(self) -> Figure:
        return self._least(self._each + self._each.mean(0), self.mean().mean + self._worst())

    def _worst(self) -> float:
        """The return against the worst bot, cross-fitted: chosen on one half of the episodes, scored on the other.

        The least of the plain means is too low, as it picks out the noise. It stands in if a bot has only one episode.
        """
        if self._counts.min() < 2:
            return float(self._means.min())
        first, second = (np.array([_mean(own[half::2]) for own in self._games.values()]) for half in (0, 1))
        return float(second[first.argmin()] + first[second.argmin()]) / 2

    def _sum(self, weights: Floats) -> Figure:
        mean, half_width = float(weights @ self._means), self._half_width(weights, _TAIL)
        return _figure(mean, mean - half_width, mean + half_width, self._counts[weights > 0].sum())

    def _least(self, sums: Floats, estimate: float) -> Figure:
        """An interval for the least true sum. One sum may be low by chance, so the upper end allows for them all."""
        low = np.min([row @ self._means - self._half_width(row, _TAIL) for row in sums])
        high = np.min([row @ self._means + self._half_width(row, _TAIL / len(sums)) for row in sums])
        return _figure(estimate, float(low), float(high), self._counts.sum())

    def _half_width(self, weights: Floats, tail: float) -> float:
        """Of Student's confidence interval, with Welch's degrees of freedom. NaN if a bot has only one episode."""
        parts, counts = (weights**2 * self._variances)[weights > 0], self._counts[weights > 0]
        if not parts.sum() > 0:
            return float(parts.sum())
        return t_quantile(parts.sum() ** 2 / (parts**2 / (counts - 1)).sum(), tail) * float(np.sqrt(parts.sum()))


def _figure(mean: float, low: float, high: float, count: int) -> Figure:
    """A figure, without an interval where there is no spread to judge by."""
    if not high > low:
        return Figure(mean, None, None, int(count))
    return Figure(mean, min(low, mean), max(high, mean), int(count))


def _seat(game: tuple[str, float]) -> str:
    seat, _ = game
    return seat


def _mean(games: Games) -> float:
    return fmean(fmean(x for seat, x in games if seat == own) for own in dict(games))


def _variance(games: Games) -> float:
    """The variance of `_mean`. The spread is taken over both seats, which errs on the wide side where they differ."""
    if len(games) < 2:
        return np.nan
    counts = Counter(seat for seat, _ in games).values()
    return float(np.var([x for _, x in games], ddof=1)) * sum(1 / count for count in counts) / len(counts) ** 2


@dataclass(frozen=True)
class PopulationScore(Result):
    """What `population` found. A failed episode is in no mean, and each interval allows for it at its worst and best.

    Attributes:
        episodes: How many were planned against each bot.
        mean_return: The population return: the mean over the bots of the return against each.
        exploitability: The loss to the worst bot, which is chosen on one half of the episodes and scored on the other.
        aggregate: The return minus the exploitability.
        naive_exploitability: The largest mean loss to a bot, as the paper has it. Noise makes it too high.
        worst_bot: The bot that gave that loss.
        outcomes, failures: How many episodes ended in each way, and how many failed for each cause.
        usage: The policy's tokens and cost.
        results: Of all agents. `bot` names the opponent of each episode.
        regret: In `matrix` and `ipd`, by bot: what an exact best response earns more than the policy, in a round.
        accuracy: With `predict`, by bot: the share of its actions that the policy predicted.
        prediction_regret: With `predict`, for each bot that does not react: the regret of the best replies to those
            predictions. If it is low and `regret` is high, the policy knows what is coming and does not use that.
    """

    game: str
    policy: str
    split: str | None
    episodes: int
    mean_return: Figure
    exploitability: Figure
    aggregate: Figure
    naive_exploitability: float
    worst_bot: str
    against: dict[str, Figure]
    outcomes: dict[str, int]
    failures: dict[str, int]
    invalid_rate: float
    usage: dict[str, float]
    notes: list[str]
    results: Results = field(repr=False)
    regret: dict[str, Figure] = field(default_factory=dict)
    accuracy: dict[str, Figure] = field(default_factory=dict)
    prediction_regret: dict[str, Figure] = field(default_factory=dict)

    def by_bot(self) -> dict[str, dict[str, Figure]]:
        """Those of `regret`, `accuracy` and `prediction_regret` that were measured."""
        return {name: own for name in ("regret", "accuracy", "prediction_regret") if (own := getattr(self, name))}

    def _facts(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("game", "policy", "mean_return", "exploitability", "worst_bot")}

    def _rows(self) -> Rows:
        rows = {bot: {"bot": bot, **columns_of(figure, "return")} for bot, figure in self._worst_first().items()}
        for name, figures in self.by_bot().items():
            rows = {bot: row | columns_of(figures.get(bot), name) for bot, row in rows.items()}
        return list(rows.values())

    def _charts(self) -> dict[str, Chart]:
        title = f"{self.policy} against the bots of {self.game}"
        return {"bot": replace(returns_chart(self._worst_first(), "bot"), title=title)}

    def _worst_first(self) -> dict[str, Figure]:
        return dict(sorted(self.against.items(), key=lambda item: item[1].mean))


@takes_play_options
def population(
    game: Any,
    policy: Any,
    *,
    episodes: int = 10,
    split: str | None = None,
    predict: bool = False,
    seed: int = 0,
    progress: Callable[[int, int], None] = lambda episodes, total: None,
    **options: Unpack[PlayOptions],
) -> PopulationScore:
    """Score a policy against each of a game's bots (arXiv:2303.03196). The other arguments are those of `play`.

    Args:
        game: One with two players and `bots`, such as `rrps`.
        policy: A name such as `predictor`, `bot:greenberg` or `hf:NAME`, a policy, or a function of a view.
        episodes: How many against each bot. The policy takes the two seats in turn.
        split: Which of the game's sets of bots, such as `train` or `test`. By default all bots.
        predict: In `matrix` or `ipd`, also ask the policy in each round what the bot will do. It doubles the calls.
        seed: The same seed gives the same random draws against a bot, whatever the policy and the split.
        progress: Told how many more episodes have finished, and how many there are in all.
    """
    rollout_config = rollout_config_of(options)
    if episodes < 1:
        raise SparringError(f"episodes must be 1 or more, not {episodes}.")
    game = on_split(load_game(game))
    bots = _bots(game, split)
    name, loaded = load_named_policy(policy, game)
    matrix = MatrixGame.of(game)
    if predict:
        if not matrix:
            raise SparringError(f"`predict` is for the games matrix and ipd, and not {name_of(game)}. Leave it out.")
        loaded = Predicting(loaded, matrix.actions)
    specs, opponents = _specs(game, (name, loaded), bots, episodes, seed)
    with budget_and_workers(options):
        played = _play(specs, rollout_config, lambda done: progress(done, len(specs)), steps=predict)
    results = played.results.with_columns({"bot": [opponents[episode] for episode in played.results["episode"]]})
    own = results.take(results["policy"] == name)
    cells = _cells(own.sound(), bots)
    low, high = (_cells(own, bots, missing) for missing in results.limits())
    against, notes = _against(cells, low, high), cut_notes(own.cut_replies())
    measures = _predictions(matrix, played.steps, name, opponents) if matrix and predict else {}
    if matrix and "truncated" in own.outcomes():
        notes.append("The limit on turns cut episodes short, so there is no regret. Raise it with --max-turns.")
    elif matrix:
        measures["regret"] = _regret(matrix, own, bots, results.limits())
    worst = min(against, key=lambda bot: against[bot].mean)
    return PopulationScore(
        game=name_of(game),
        policy=name,
        split=split,
        episodes=episodes,
        mean_return=cells.mean().widened(low.mean(), high.mean()),
        exploitability=cells.exploitability().widened(high.exploitability(), low.exploitability()),
        aggregate=cells.aggregate().widened(low.aggregate(), high.aggregate()),
        naive_exploitability=0 - against[worst].mean,
        worst_bot=worst,
        against=against,
        outcomes=own.outcomes(),
        failures=own.reasons("failed"),
        invalid_rate=own.invalid_rate(),
        usage=own.usage(),
        notes=_notes(bots, against) + notes,
        results=results,
        **measures,
    )


def _bots(game: Game, split: str | None) -> list[str]:
    info = GameInfo(game)
    if not info.bots or len(players_of(game)) != 2:
        raise SparringError(f"{name_of(game)} has no population. That takes two players and `bots`, as in rrps.")
    if split is not None and split not in info.bot_splits:
        raise unknown(f"split of the bots of {name_of(game)},", split, info.bot_splits)
    return list(info.bots if split is None else info.bot_splits[split])


def _specs(
    game: Game, own: NamedPolicy, bots: Sequence[str], episodes: int, seed: int
) -> tuple[list[EpisodeSpec], dict[int, str]]:
    """The specs, and the bot of each episode. The bots take turns, so that an outage costs them all alike."""
    everyone, players, npcs = sorted(GameInfo(game).bots), players_of(game), load_npcs(game)
    seatings = {}
    for bot in bots:
        others = dict.fromkeys(players, (f"bot:{bot} as opponent", Bot(bot, game=game))) | npcs
        seatings[bot] = each_seating(dict.fromkeys(players, own), others, [[agent] for agent in players])
    specs, opponents = [], {}
    for repeat in range(episodes):
        for bot in bots:
            number = repeat * len(everyone) + everyone.index(bot)  # it seeds the actions, so no split may change it
            policies = seatings[bot][repeat % len(players)]
            specs.append(EpisodeSpec(game, policies, number, number, derive(seed, "population", bot, repeat)))
            opponents[number] = bot
    return specs, opponents


def _play(specs: Sequence[EpisodeSpec], rollout_config: RolloutConfig, progress: Progress, *, steps: bool) -> Played:
    fitting = max(1, _ROWS // GameInfo(specs[0].game).decisions)
    rollout_config = rollout_config.model_copy(update={"at_once": min(rollout_config.at_once, fitting)})
    if all(can_duel(spec, rollout_config) for spec in specs):
        return Played(Steps(NO_STEPS), duel(specs, rollout_config, progress))
    return run(specs, rollout_config, progress, steps=steps)


def _cells(own: Results, bots: Sequence[str], missing: float = 0.0) -> Cells:
    """The statistics with `missing` as the return of each failed episode."""
    games = {bot: [*zip(its["agent"], its.filled(missing), strict=True)] for bot, its in own.split("bot").items()}
    return Cells({bot: games[bot] for bot in bots if bot in games})


def _against(completed: Cells, lowest: Cells, highest: Cells) -> dict[str, Figure]:
    """By bot, with intervals that allow for the failed episodes at both extremes."""
    lows, highs = lowest.against(), highest.against()
    return {bot: figure.widened(lows[bot], highs[bot]) for bot, figure in completed.against().items()}


def _regret(matrix: MatrixGame, own: Results, bots: Sequence[str], limits: Span) -> dict[str, Figure]:
    best = {(bot, agent): matrix.best_return(bot, seat) for bot in bots for seat, agent in enumerate(AGENTS)}
    bests = np.array([best[key] for key in zip(own["bot"], own["agent"], strict=True)])

    def regrets(missing: float) -> Results:
        lost = np.maximum(bests - own.filled(missing), 0) / matrix.rounds
        return own.with_columns({"return": lost})

    worst, top = limits
    extremes = (_cells(regrets(missing).without("outcome"), bots) for missing in (top, worst))
    return _against(_cells(regrets(worst).sound(), bots), *extremes)


def _predictions(
    matrix: MatrixGame, steps: Steps, policy: str, opponents: Mapping[int, str]
) -> dict[str, dict[str, Figure]]:
    hits, missed = defaultdict(list), defaultdict(list)
    for found in foresight(matrix, steps, policy):
        hits[opponents[found.episode]].append((found.agent, found.accuracy))
        missed[opponents[found.episode]].append((found.agent, found.regret))
    steady = {bot: games for bot, games in missed.items() if not matrix.reacts(bot)}
    return {"accuracy": Cells(hits).against(), "prediction_regret": Cells(steady).against()}


def _notes(bots: Sequence[str], against: Mapping[str, Figure]) -> list[str]:
    notes = []
    if missing := [bot for bot in bots if bot not in against]:
        notes.append(f"No episode was completed against {', '.join(missing)}, so the means are for the other bots.")
    if any(figure.samples < 2 for figure in against.values()):
        notes.append("A bot has only one episode, so the exploitability is the naive one, and there are no intervals.")
    return notes
