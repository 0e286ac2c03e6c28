"""The reader of Sparring's own results: result and step tables, and the folders of arenas and runs.

Policies are rated, whichever agents they played. Rivals are compared within an episode. Where an own or a team's return
counts, policies are compared with the others that met the same task as the same agents.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparring.core.errors import SparringError
from sparring.rate.data import (
    UNBOUNDED,
    Evidence,
    Matches,
    TaskScores,
    by_sign,
    highest,
    pairs_within,
    unbounded,
    within,
)
from sparring.rate.readers.matches import SELF_PLAY
from sparring.rate.readers.sheet import Reading, Sheet, compacted, numbered
from sparring.runs import Run
from sparring.runs.arena import ArenaFolder
from sparring.stats import limits_of, span_of
from sparring.tables import Results, Steps, io
from sparring.tables.schema import clean
from sparring.tables.table import Floats, Ints, first_rows

RIVALRIES = ("win-loss", "margin")
_KEYS = ("game", "group", "episode", "split", "task", "seed", "agent", "policy", "evaluated", "scoring")
_EPISODE = ("game", "group", "episode")


class _Comparisons(NamedTuple):
    """Two policies, the first one's margin, and a row that it comes from."""

    a: Ints
    b: Ints
    margin: Floats
    row: Ints


class NothingToCompare(SparringError):
    """No two policies met, as rivals or on the same tasks."""


def read(sheet: Sheet) -> Reading | None:
    if not all(map(sheet.column, ("episode", "agent", "policy"))):
        return None
    if sheet.column("return"):
        return from_results(Results(clean(sheet.raw, sheet.named, ())))
    return from_steps(Steps(clean(sheet.raw, sheet.named, ()))) if sheet.column("reward") else None


def is_our_folder(path: Path) -> bool:
    return path.is_dir() and (ArenaFolder(path).started() or Run(path).started())


def from_folder(path: Path) -> Reading:
    arena, run = ArenaFolder(path), Run(path)
    if arena.started():
        results = arena.results()
        if not results:
            raise SparringError(f"No game has ended yet in {path}. Go on with: sparring arena --resume {path}")
        with io.naming(path):
            return from_results(results)
    run.config()
    if run.checkpoints() and run.checkpoint().pool.is_file() and (reading := _from_pool(run)):
        return reading
    with suppress(NothingToCompare):
        if files := run.step_files():
            return from_steps(Steps.joined([Steps.read(file) for file in files]))
    raise SparringError(
        f"In the run {path}, no two policies met as rivals. To rate its checkpoints, play them: "
        f"sparring arena GAME {path}@0 {path} --budget 1000"
    )


def _from_pool(run: Run) -> Reading | None:
    """A pool keeps only each pair's points, so they are taken as wins and losses. That can only widen an interval."""
    checkpoint, fixed = run.checkpoint(), run.config()["pool"]["fixed"]
    labels = {f"fixed:{place}": f"fixed:{place} ({policy['kind']})" for place, policy in enumerate(fixed)}

    def name(member: int | str) -> str:
        return labels.get(str(member)) or f"{run.path.name}@{checkpoint.update if member == 'current' else member}"

    rows = [row for row in run.pool_games(checkpoint) if name(row["of"]) != name(row["against"])]
    names = sorted({name(row[side]) for row in rows for side in ("of", "against")})
    if not names:
        return None
    wins = np.zeros((len(names), len(names)))
    for row in rows:
        own, other = names.index(name(row["of"])), names.index(name(row["against"]))
        wins[own, other] += row["points"]
        wins[other, own] += row["games"] - row["points"]
    how = "the games of a run's pool, each credited to the checkpoint that the learner became next"
    played = Matches.of_wins(wins)
    played = replace(played, outcome=np.full(len(played.a), np.nan))
    return Reading(Evidence(kind="matches", names=names, played=played), how)


def from_steps(steps: Steps) -> Reading:
    trajectory = steps.ids(*_EPISODE, "agent")
    first = first_rows(trajectory)
    returns = pa.array(np.bincount(trajectory, steps["reward"]), mask=steps.in_failed_episode()[first])
    table = steps.arrow.select([name for name in _KEYS if name in steps]).take(first).append_column("return", returns)
    if "truncated" in steps:
        cut = np.bincount(trajectory, steps.arrow["truncated"].fill_null(False).to_numpy()) > 0
        table = table.append_column("outcome", pa.array(np.where(cut, "truncated", "finished")))
    reading = from_results(_with_idle_agents(Results(table)))
    return reading._replace(format=reading.format.replace("results", "steps", 1))


def _with_idle_agents(results: Results) -> Results:
    """Steps have no row for a rival that never acted. Without one, a forfeit on the first action would cost nothing."""
    rival, added = np.isin(_scoring(results), RIVALRIES) & ~_has(results, "evaluated"), []
    for game in np.unique(results.ids("game")[rival]):
        own = results.take(results.ids("game") == game)
        episode, policies = own.ids(*_EPISODE), {agent: {*x["policy"]} for agent, x in own.split("agent").items()}
        sizes, totals = np.bincount(episode), np.bincount(episode, own["return"])
        if sizes.max() < len(policies):  # its agents are not the same in every episode
            continue
        total = np.nanmean(totals[sizes == len(policies)])
        for short in np.flatnonzero(sizes < len(policies)):
            rows = own.take(episode == short).rows()
            absent = sorted(policies.keys() - {row["agent"] for row in rows})
            if any(len(policies[agent]) > 1 for agent in absent):
                raise SparringError(
                    f"In episode {rows[0]['episode']} an agent never acted, and steps do not say who played it. "
                    "Rate the results, or the arena's folder."
                )
            share = (total - totals[short]) / len(absent)
            added += [rows[0] | {"agent": x, "policy": min(policies[x]), "return": share} for x in absent]
    return Results.joined([results, Results(pa.Table.from_pylist(added, results.arrow.schema))]) if added else results


def from_results(results: Results) -> Reading:
    """Read a result table. A match is left out whole if a game of it has no result, to keep its seats balanced."""
    failed = np.isnan(results["return"].astype(float)) | _ended(results, "failed")
    returns = np.where(_in_any(results.ids(*_EPISODE), failed), np.nan, results["return"].astype(float))
    results = results.with_columns({"return": returns, "partners": _partners(results)}).take(_under_test(results))
    results = results.with_columns({"scoring": pa.array(_scoring(results), pa.string())})

    episode, failed, undecided = results.ids(*_EPISODE), np.isnan(results["return"]), _undecided(results)
    match = results.ids("match") if "match" in results and results["match"].dtype.kind == "i" else episode  # no metric
    lost = failed | undecided
    broken = _in_any(match, lost)
    if broken.all():
        raise NothingToCompare(
            "Every match has a game that was cut off before anybody won. Raise --max-turns, or the game's own limit."
            if undecided.any()
            else "Every episode failed, or belongs to a match in which another did."
        )
    reading = _compared(results.take(~broken))
    causes = {
        "failed episodes": failed,
        "episodes that were cut off before anybody won": undecided,
        "episodes whose match had a failed one" if failed.any() else "other episodes of those matches": broken & ~lost,
    }
    left_out = {cause: len(np.unique(episode[rows])) for cause, rows in causes.items()} | dict(reading.left_out)
    completed = partial(_completed, results, lost, reading.evidence.names) if lost.any() else None
    return reading._replace(evidence=replace(reading.evidence, completed=completed), left_out=left_out)


def _compared(results: Results) -> Reading:
    """The matches in episodes that all have a result."""
    names, [who] = numbered(results.arrow["policy"])
    if (who < 0).any():
        raise SparringError("Some rows have no policy. Fill them in.")
    episode, returns, scoring = results.ids(*_EPISODE), results["return"], results["scoring"]
    (games, [game]), (tasks, [task]) = numbered(_text(results, "game", "the game")), numbered(_task_names(results))
    rival = _is_rival(results)

    met = _rivals(results, rival, who, returns, scoring == "margin")
    self_play = np.setdiff1d(episode[rival & (np.bincount(episode)[episode] > 1)], episode[met.row])
    a, b, margin, at = (np.r_[both] for both in zip(met, _alone(results, ~rival, who, task, returns), strict=True))
    if not len(a):
        raise NothingToCompare(
            "No two policies met here, as rivals or on the same tasks. To rate some, play them with `sparring arena`."
        )
    by_wins = rival & (scoring == "win-loss")
    worst, best = _bounds(results)
    widest = np.where(by_wins, 1, best - worst)
    score = np.where(widest[at] > 0, within(margin, widest[at]), unbounded(margin, a, b, game[at]))

    rated = np.isin(who, np.r_[a, b])
    kept, (a, b, own) = compacted(names, a, b, who[rated])
    cluster, in_one_unit = task[at] if len(tasks) > 1 else None, len(games) == 1 and not (widest > 0).any()
    game_of = np.zeros(len(tasks), np.int64)
    game_of[task] = game
    evidence = Evidence(
        kind="matches",
        names=kept,
        tasks=tasks,
        games=[games[x] for x in game_of] if len(games) > 1 else (),
        played=Matches(
            len(kept), a, b, score, np.ones(len(a)), cluster, margin if in_one_unit else None, by_sign(margin)
        ),
        scored=TaskScores.averaged(own, task[rated], returns[rated]),
        seated=bool(rival.all()),
        figures=_figures(results, who, episode, returns, rival, np.unique(who[rated])),
    )
    firsts = np.unique(game, return_index=True)[1]
    how = "; ".join(_rule(games[game[row]], by_wins[row], rival[row], widest[row]) for row in firsts)
    return Reading(
        evidence,
        f"results of {episode.max() + 1:,} episodes; {how}; clustered by seed or task ({len(tasks):,})",
        {SELF_PLAY: len(self_play)},
        [f"{name} was never compared with another policy." for name in names if name not in kept],
    )


def _undecided(results: Results) -> Any:
    """Rivals' truncated episodes in a game that pays nothing for those. As draws they would reward stalling."""
    episode, returns = results.ids(*_EPISODE), results["return"]
    cut = _in_any(episode, _ended(results, "truncated")) & np.isin(results["scoring"], RIVALRIES) & ~np.isnan(returns)
    return cut & ~_in_any(results.ids("game"), cut & (returns != 0))


def _completed(results: Results, lost: Any, names: Sequence[str], favour: Floats) -> Evidence:
    """The evidence with `lost` returns filled in: the best for the most favoured rival, the worst for the least."""
    policies, [who] = numbered(results.arrow["policy"])
    favour_of = dict(zip(names, favour, strict=True))
    own = np.array([favour_of.get(name, np.nan) for name in policies])[who]
    episode = results.ids(*_EPISODE)
    least, most = -highest(episode, -own), highest(episode, own)
    among_rivals = np.divide(own - least, most - least, out=np.full(len(own), 0.5), where=most > least)
    worst, best = _limits(results, lost)
    filled = worst + (best - worst) * np.where(_is_rival(results), among_rivals, own > 0)
    results = results.with_columns({"return": np.where(lost, filled, results["return"])})
    return _compared(results.take(~np.isnan(own))).evidence


def _bounds(results: Results) -> tuple[Floats, Floats]:
    """For each row, the worst and the best return that its game allows. NaN where no row of the game says."""
    if "worst_return" not in results or "best_return" not in results:
        return np.full(len(results), np.nan), np.full(len(results), np.nan)
    game = results.ids("game")
    return -highest(game, -results["worst_return"].astype(float)), highest(game, results["best_return"].astype(float))


def _limits(results: Results, lost: Any) -> tuple[Floats, Floats]:
    """For each row, the worst and the best that a missing return is taken to be."""
    (worst, best), game = _bounds(results), results.ids("game")
    for rows in (game == x for x in np.unique(game[np.isnan(worst)])):
        seen = np.unique(results["return"][rows & ~lost]).tolist() or [0]
        low, high = limits_of(seen, span_of(seen, results["scoring"][rows][0]))
        worst[rows], best[rows] = (low, high) if low < high else (-1, 1)
    return worst, best


def _in_any(ids: Ints, flags: Any) -> Any:
    """For each row, whether any row with its id is flagged."""
    return (np.bincount(ids, flags) > 0)[ids]


def _ended(results: Results, outcome: str) -> Any:
    return pc.equal(_text(results, "outcome"), outcome).to_numpy()


def _is_rival(results: Results) -> Any:
    return np.isin(results["scoring"], RIVALRIES) & ~_has(results, "evaluated")


def _under_test(results: Results) -> Any:
    """Without a game's non-player agents, and without the opponents and partners of a policy that is evaluated."""
    policy, agent = _text(results, "policy"), _text(results, "agent")
    kept = ~_has(results, "evaluated") | pc.equal(policy, _text(results, "evaluated")).to_numpy()
    for name in pc.unique(agent).to_pylist():
        kept &= ~pc.and_(pc.equal(agent, name), pc.ends_with(policy, f" as {name}")).to_numpy()
    return kept


def _partners(results: Results) -> Ints:
    """Equal for episodes in which an evaluated policy had the same others at its table."""
    other = _has(results, "evaluated") & ~pc.equal(_text(results, "policy"), _text(results, "evaluated")).to_numpy()
    policy, episode = results.ids("policy"), results.ids(*_EPISODE)
    marks = np.random.default_rng(0).integers(2**40, size=policy.max() + 1)[policy]
    return np.bincount(episode, marks * other).astype(np.int64)[episode]


def _task_names(results: Results) -> Any:
    """What the episodes that share their randomness have in common."""
    present = [name for name in ("task", "seed", "group") if name in results]
    known = [name for name in present if pc.count_distinct(results.arrow[name], mode="all").as_py() > 1]
    if "seat" in results and "seed" in results and "seed" not in known:  # in our own tables it is the group's
        known = ["seed"]
    parts = [results.arrow[name].cast(pa.string()) for name in (*known, "episode")]
    splits = [_text(results, "split")] if results.ids("split").any() else []  # they may use the same ids
    return pc.binary_join_element_wise(_text(results, "game"), *splits, pc.coalesce(*parts).fill_null(""), " ")


def _scoring(results: Results) -> Any:
    """Where a table does not say, agents are rivals if their returns always have the same sum, and ever differ."""
    scoring, game = _text(results, "scoring").to_numpy().astype(object), results.ids("game")
    episode, returns = results.ids(*_EPISODE), results["return"]
    totals, sizes = np.bincount(episode, returns)[episode], np.bincount(episode)[episode]
    for rows in (np.flatnonzero((game == x) & (scoring == "")) for x in np.unique(game[scoring == ""])):
        met = rows[(sizes[rows] > 1) & ~np.isnan(returns[rows])]
        rivals = len(met) and np.ptp(totals[met]) < 1e-6 and np.ptp(returns[met]) > 0
        if rivals:
            scoring[rows] = "win-loss" if np.abs(returns[met]).max() <= 1 else "margin"
        else:
            scoring[rows] = "solo"
    return scoring


def _rivals(results: Results, rows: Any, who: Ints, returns: Floats, by_margin: Any) -> _Comparisons:
    """Every two agents of an episode, the earlier seat first. Without a column `seat`, their names order them."""
    if _has(results, "seat").all():
        seat = results["seat"]
    else:
        _, [seat] = numbered(results.arrow["agent"])
    rows = np.flatnonzero(rows)[np.argsort(seat[rows], kind="stable")]
    i, j = (rows[side] for side in pairs_within(results.ids(*_EPISODE)[rows]))
    i, j = i[who[i] != who[j]], j[who[i] != who[j]]
    gap = returns[i] - returns[j]
    return _Comparisons(who[i], who[j], np.where(by_margin[i], gap, np.sign(gap)), i)


def _alone(results: Results, rows: Any, who: Ints, task: Ints, returns: Floats) -> _Comparisons:
    """Comparisons of mean returns on a task: as the same agent, or if evaluated, with the same partners."""
    role = np.where(_has(results, "evaluated"), 2 * results.ids("partners"), 2 * results.ids("agent") + 1)
    _, first, situation = np.unique((task * (role.max() + 1) + role)[rows], return_index=True, return_inverse=True)
    means = TaskScores.averaged(who[rows], situation, returns[rows])
    i, j = pairs_within(means.task)
    row = np.flatnonzero(rows)[first[means.task[i]]]
    return _Comparisons(means.agent[i], means.agent[j], means.score[i] - means.score[j], row)


def _figures(results: Results, who: Ints, episode: Ints, returns: Floats, rival: Any, rated: Ints) -> dict[str, Floats]:
    """More figures for each policy. A rival wins with the sole top return; any other with 1 or more, as in `eval`."""
    top = returns == highest(episode, returns)
    wins = np.bincount(who, np.where(rival, top & (np.bincount(episode, top)[episode] == 1), returns >= 1))
    columns = [name for name in ("input_tokens", "output_tokens") if name in results]
    tokens = np.bincount(who, sum((np.nan_to_num(results[name].astype(float)) for name in columns), np.zeros(len(who))))
    figures = {
        "games": np.bincount(who[np.unique(episode * (who.max() + 1) + who, return_index=True)[1]]) * 1.0,
        "mean_return": np.bincount(who, returns) / np.bincount(who),
        "tokens_per_win": tokens / np.where((wins > 0) & (tokens > 0), wins, np.nan),
    }
    return {name: values[rated] for name, values in figures.items()}


def _rule(game: str, by_wins: bool, rivals: bool, widest: float) -> str:
    if by_wins:
        return f"{game} by win or loss"
    measure = "margin" if rivals else "return on the same tasks"
    return f"{game} by {measure}, " + (f"where a gap of {widest:.4g} is a whole win" if widest > 0 else UNBOUNDED)


def _has(results: Results, column: str) -> Any:
    return pc.not_equal(_text(results, column), "").to_numpy()


def _text(results: Results, column: str, default: str = "") -> Any:
    values = results.arrow[column] if column in results else pa.chunked_array([pa.nulls(len(results))])
    return values.cast(pa.string()).fill_null(default)
