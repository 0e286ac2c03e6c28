"""Our own result and step tables. Policies are rated, whichever seats they had.

Rivals are compared within an episode. Where an own or a team's return counts, policies are compared with the others
that met the same task from the same seats.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparring.errors import SparringError
from sparring.rate.evidence import Evidence, Scores
from sparring.rate.layouts.matches import SELF_PLAY
from sparring.rate.layouts.sheet import Reading, Sheet, compacted, numbered
from sparring.rate.matches import Matches, pairs_within
from sparring.tables import Results, Steps
from sparring.tables.columns import clean
from sparring.tables.table import Floats, Ints, first_rows

RIVALRIES = ("win-loss", "margin")
_KEYS = ("game", "group", "episode", "task", "seed", "agent", "policy", "evaluated", "scoring")
_Comparisons = tuple[Ints, Ints, Floats, Ints]  # two policies, the first one's margin, and a row that it comes from


class NothingToCompare(SparringError):
    pass


def read(sheet: Sheet) -> Reading | None:
    if not all(map(sheet.column, ("episode", "agent", "policy"))):
        return None
    if sheet.column("return"):
        return from_results(Results(clean(sheet.raw, sheet.named, ())))
    return from_steps(Steps(clean(sheet.raw, sheet.named, ()))) if sheet.column("reward") else None


def from_steps(steps: Steps) -> Reading:
    seat = steps.ids("game", "group", "episode", "agent")
    seats = steps.arrow.select([name for name in _KEYS if name in steps]).take(first_rows(seat))
    returns = pa.array(np.bincount(seat, steps["reward"]), mask=steps.in_failed_episode()[first_rows(seat)])
    reading = from_results(Results(seats.append_column("return", returns)))
    note = "Steps have no row for a seat that never moved, so a forfeit on the first move is not rated. Results have."
    return reading._replace(layout=reading.layout.replace("results", "steps", 1), notes=[*reading.notes, note])


def from_results(results: Results) -> Reading:
    results, left_out = _sound(results)
    results = results.with_columns({"partners": _partners(results)}).take(_under_test(results))
    names, [who] = numbered(results.arrow["policy"])
    if (who < 0).any():
        raise SparringError("Some rows have no policy. Fill them in.")
    episode, returns = results.ids("game", "group", "episode"), results["return"].astype(float)
    (games, [game]), (tasks, [task]) = numbered(_text(results, "game", "the game")), numbered(_task_names(results))
    scoring = _scoring(results, episode, returns)
    rival = np.isin(scoring, RIVALRIES) & ~_has(results, "evaluated")

    met = _rivals(results, rival, who, returns, scoring == "margin")
    left_out[SELF_PLAY] = len(np.setdiff1d(episode[rival & (np.bincount(episode)[episode] > 1)], episode[met[-1]]))
    a, b, margin, at = (np.r_[both] for both in zip(met, _alone(results, ~rival, who, task, returns), strict=True))
    if not len(a):
        raise NothingToCompare(
            "No two policies met here, as rivals or on the same tasks. To rate some, play them with `sparring arena`."
        )
    widest = np.zeros(len(games))
    np.maximum.at(widest, game[at], np.abs(margin))
    score = 0.5 + margin / np.where(widest, widest, 1)[game[at]] / 2

    rated = np.isin(who, np.r_[a, b])
    kept, (a, b, own) = compacted(names, a, b, who[rated])
    game_of = np.zeros(len(tasks), np.int64)
    game_of[task] = game
    evidence = Evidence(
        kind="matches",
        names=kept,
        tasks=tasks,
        games=[games[x] for x in game_of] if len(games) > 1 else (),
        played=Matches(len(kept), a, b, score, np.ones(len(a)), task[at] if len(tasks) > 1 else None),
        scored=Scores.averaged(own, task[rated], returns[rated]),
        seated=bool(rival.all()),
        figures=_figures(results, who, episode, returns, rival, np.unique(who[rated])),
    )
    how = "; ".join(
        _rule(name, scoring[game == x][0], rival[game == x].any(), widest[x]) for x, name in enumerate(games)
    )
    notes = [f"{name} was never compared with another policy." for name in names if name not in kept]
    return Reading(
        evidence,
        f"results of {episode.max() + 1:,} episodes; {how}; clustered by deal or task ({len(tasks):,})",
        left_out,
        notes,
    )


def _sound(results: Results) -> tuple[Results, dict[str, int]]:
    """A match is left out whole if one of its games failed, or its seats would not be balanced."""
    episode, failed = results.ids("game", "group", "episode"), np.isnan(results["return"].astype(float))
    if "outcome" in results:
        failed |= results["outcome"] == "failed"
    failed = (np.bincount(episode, failed) > 0)[episode]
    match = results.ids("match") if "match" in results and results["match"].dtype.kind == "i" else episode  # no metric
    broken = (np.bincount(match, failed) > 0)[match]
    if broken.all():
        raise NothingToCompare("Every episode failed, or belongs to a match in which another did.")
    counts = {"failed episodes": failed, "episodes whose match had a failed one": broken & ~failed}
    return results.take(~broken), {cause: len(np.unique(episode[rows])) for cause, rows in counts.items()}


def _under_test(results: Results) -> Any:
    """Without a game's cast, and without the opponents and partners of a policy that is evaluated."""
    policy, agent = _text(results, "policy"), _text(results, "agent")
    kept = ~_has(results, "evaluated") | pc.equal(policy, _text(results, "evaluated")).to_numpy()
    for name in pc.unique(agent).to_pylist():
        kept &= ~pc.and_(pc.equal(agent, name), pc.ends_with(policy, f" as {name}")).to_numpy()
    return kept


def _partners(results: Results) -> Ints:
    """Equal for episodes in which an evaluated policy had the same others at its table."""
    other = _has(results, "evaluated") & ~pc.equal(_text(results, "policy"), _text(results, "evaluated")).to_numpy()
    policy, episode = results.ids("policy"), results.ids("game", "group", "episode")
    marks = np.random.default_rng(0).integers(2**40, size=policy.max() + 1)[policy]
    return np.bincount(episode, marks * other).astype(np.int64)[episode]


def _task_names(results: Results) -> Any:
    """What the episodes that share their luck have in common."""
    known = [
        x
        for x in ("task", "seed", "group")
        if x in results and pc.count_distinct(results.arrow[x], mode="all").as_py() > 1
    ]
    if "seat" in results and "seed" in results and "seed" not in known:  # in our own tables it is the deal's
        known = ["seed"]
    parts = [results.arrow[name].cast(pa.string()) for name in (*known, "episode")]
    return pc.binary_join_element_wise(_text(results, "game"), pc.coalesce(*parts).fill_null(""), " ")


def _scoring(results: Results, episode: Ints, returns: Floats) -> Any:
    """Where a table does not say, seats are rivals if their returns always have the same sum, and ever differ."""
    scoring, game = _text(results, "scoring").to_numpy().astype(object), results.ids("game")
    totals, seats = np.bincount(episode, returns)[episode], np.bincount(episode)[episode]
    for rows in (np.flatnonzero((game == x) & (scoring == "")) for x in np.unique(game[scoring == ""])):
        met = rows[seats[rows] > 1]
        rivals = len(met) and np.ptp(totals[met]) < 1e-6 and np.ptp(returns[met]) > 0
        scoring[rows] = "solo" if not rivals else "win-loss" if np.abs(returns[met]).max() <= 1 else "margin"
    return scoring


def _rivals(results: Results, rows: Any, who: Ints, returns: Floats, by_margin: Any) -> _Comparisons:
    """Every two seats of an episode, the earlier one first. Without a column `seat`, the agents' names order them."""
    seat = results["seat"] if _has(results, "seat").all() else numbered(results.arrow["agent"])[1][0]
    rows = np.flatnonzero(rows)[np.argsort(seat[rows], kind="stable")]
    i, j = (rows[side] for side in pairs_within(results.ids("game", "group", "episode")[rows]))
    i, j = i[who[i] != who[j]], j[who[i] != who[j]]
    return who[i], who[j], np.where(by_margin[i], returns[i] - returns[j], np.sign(returns[i] - returns[j])), i


def _alone(results: Results, rows: Any, who: Ints, task: Ints, returns: Floats) -> _Comparisons:
    """By mean returns on a task: from one seat, or if evaluated, with the same partners."""
    seat = np.where(_has(results, "evaluated"), 2 * results.ids("partners"), 2 * results.ids("agent") + 1)
    _, first, situation = np.unique((task * (seat.max() + 1) + seat)[rows], return_index=True, return_inverse=True)
    means = Scores.averaged(who[rows], situation, returns[rows])
    i, j = pairs_within(means.task)
    return means.agent[i], means.agent[j], means.score[i] - means.score[j], np.flatnonzero(rows)[first[means.task[i]]]


def _figures(results: Results, who: Ints, episode: Ints, returns: Floats, rival: Any, rated: Ints) -> dict[str, Floats]:
    """A rival wins with more than every other seat. Any other win is a return of 1 or more, as in `eval`."""
    best = np.full(episode.max() + 1, -np.inf)
    np.maximum.at(best, episode, returns)
    top = returns == best[episode]
    wins = np.bincount(who, np.where(rival, top & (np.bincount(episode, top)[episode] == 1), returns >= 1))
    columns = [name for name in ("input_tokens", "output_tokens") if name in results]
    tokens = np.bincount(who, sum((np.nan_to_num(results[name].astype(float)) for name in columns), np.zeros(len(who))))
    figures = {
        "games": np.bincount(who[np.unique(episode * (who.max() + 1) + who, return_index=True)[1]]) * 1.0,
        "mean_return": np.bincount(who, returns) / np.bincount(who),
        "tokens_per_win": tokens / np.where((wins > 0) & (tokens > 0), wins, np.nan),
    }
    return {name: values[rated] for name, values in figures.items()}


def _rule(game: str, scoring: str, rivals: bool, widest: float) -> str:
    if rivals and scoring == "win-loss":
        return f"{game} by win or loss"
    measure = "margin" if rivals else "return on the same tasks"
    return f"{game} by {measure}, where a gap of {widest or 1:.4g} is a whole win"


def _has(results: Results, column: str) -> Any:
    return pc.not_equal(_text(results, column), "").to_numpy()


def _text(results: Results, column: str, default: str = "") -> Any:
    values = results.arrow[column] if column in results else pa.chunked_array([pa.nulls(len(results))])
    return values.cast(pa.string()).fill_null(default)
