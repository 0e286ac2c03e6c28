"""What the episode viewer is given: the episodes most worth reading, and others at random, within a page's size."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from math import isfinite
from typing import Any, NamedTuple

import numpy as np

from sparring.report.credits import WITHIN_GROUPS, Credit
from sparring.report.episodes import MOST_CHARACTERS, MOST_TURNS, TEXTS, Episodes
from sparring.report.page import as_json
from sparring.report.text import counted, shortened
from sparring.report.triage import KINDS, Triaged, triage

_READ, _WORK = 2000, 60_000  # the episodes that triage reads, and how many short turns they may be worth
_SHOWN, _BYTES = 300, 4_000_000
_EPISODE_CHARACTERS = 200_000
_TEXTS = ("before", *TEXTS, "after")


class Batch(NamedTuple):
    """Episodes whose advantages were computed together."""

    episodes: Episodes
    credits: Mapping[str, Credit]


class _Candidate(NamedTuple):
    batch: Batch
    number: int
    turns: list[dict[str, Any]]
    triaged: Triaged


def viewer(batches: Sequence[Batch], seed: int, source: str = "") -> dict[str, Any]:
    """`source` says which episodes the batches are, if not all that there were."""
    pools = [_candidates(batch, seed, len(batches)) for batch in batches]
    pool = [candidate for some in zip_longest(*pools) for candidate in some if candidate]
    muted = _normal_play(pool)
    idle = WITHIN_GROUPS if all(batch.episodes.alone for batch in batches) else ()
    names = [name for name in batches[-1].credits if name not in idle and all(name in x.credits for x in batches)]
    shown = list(_fitting(_chosen(pool, muted), names))
    scales = {name: max(batch.credits[name].scale for batch in batches) for name in names}
    return {
        "note": f"{source} {_sampling_note(batches, len(pool), shown, muted)}".strip(),
        "data": {
            "estimators": [{"name": x, "meaning": batches[-1].credits[x].meaning, "scale": scales[x]} for x in names],
            "kinds": KINDS,
            "muted": muted,
            "episodes": shown,
        },
    }


def _candidates(batch: Batch, seed: int, batches: int) -> list[_Candidate]:
    numbers = batch.episodes.sample(seed, _READ // batches, _WORK // batches)
    each = zip(numbers.tolist(), batch.episodes.turns(numbers), strict=True)
    return [_Candidate(batch, number, turns, triage(turns)) for number, turns in each]


def _normal_play(pool: Sequence[_Candidate]) -> list[str]:
    """Repeating oneself is no fault where most episodes do it, or where moves are single words, such as `call`."""
    counts = Counter(kind for candidate in pool for kind in candidate.triaged.points)
    usual = {kind for kind in ("loop", "stagnation") if counts[kind] > max(len(pool) / 2, 4)}
    actions = (turn.get("action") or turn.get("response", "") for candidate in pool for turn in candidate.turns)
    return sorted(usual if any(re.search(r"[\s(]", action) for action in actions) else usual | {"loop"})


def _chosen(pool: Sequence[_Candidate], muted: Sequence[str]) -> list[_Candidate]:
    """By turns, the worst that is left and the next of the random ones, so that both survive a cut."""
    harm = [_harm(found.triaged.points, muted) for found in pool]
    worst = sorted(np.flatnonzero(harm).tolist(), key=harm.__getitem__)
    places = dict.fromkeys(
        place for pair in zip_longest(worst, range(len(pool))) for place in pair if place is not None
    )
    return [pool[place] for place in places][:_SHOWN]


def _harm(points: Mapping[str, int], muted: Sequence[str]) -> int:
    return sum(min(x, 0) for kind, x in points.items() if kind not in muted)


def _fitting(chosen: Sequence[_Candidate], estimators: Sequence[str]) -> Iterator[dict[str, Any]]:
    left = _BYTES
    for candidate in chosen:
        episode = _episode(candidate, estimators)
        if (size := len(as_json(episode).encode(errors="replace"))) <= left:
            left -= size
            yield episode


def _episode(candidate: _Candidate, estimators: Sequence[str]) -> dict[str, Any]:
    (episodes, credits), turns = candidate.batch, candidate.turns
    turns = _with_context(episodes, turns)
    rows = [turn["row"] for turn in turns]
    sizes = [len(turn[name]) for turn in turns for name in _TEXTS if name in turn]
    most = _EPISODE_CHARACTERS // len(sizes) if sum(sizes) > _EPISODE_CHARACTERS else None
    seats = {turn.get("agent", ""): turn for turn in turns}
    return {
        **{name: turns[0][name] for name in ("episode", "group", "game", "task", "update") if name in turns[0]},
        "length": int(episodes.lengths[candidate.number]),
        "failed": bool(episodes.failed[candidate.number]),
        "seats": [_seat(episodes, turn) for turn in seats.values()],
        "turns": [_turn(turn, [*seats].index(turn.get("agent", "")), most) for turn in turns],
        "rewards": _rounded(episodes.rewards[rows]),
        "advantages": [_rounded(credits[name].values[rows]) for name in estimators],
        "signals": candidate.triaged.signals,
        "points": candidate.triaged.points,
    }


def _with_context(episodes: Episodes, turns: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """With the messages `before` each agent's first turn and `after` its last."""
    turns = [dict(turn) for turn in turns]
    for name, read, order in [("before", episodes.messages_before, -1), ("after", episodes.messages_after, 1)]:
        for turn in {turn.get("agent"): turn for turn in turns[::order]}.values():
            if text := read(turn["row"]):
                turn[name] = shortened(text, MOST_CHARACTERS)
    return turns


def _seat(episodes: Episodes, turn: Mapping[str, Any]) -> dict[str, Any]:
    trajectory = episodes.trajectory[turn["row"]]
    own, mean, peers = _rounded([values[trajectory] for values in (episodes.returns, *episodes.peers)])
    return {
        "agent": turn.get("agent", "agent"),
        "policy": turn.get("policy"),
        "return": own,
        "mean": mean,
        "peers": peers,
    }


def _turn(turn: Mapping[str, Any], seat: int, most: int | None) -> dict[str, Any]:
    texts = {name: turn[name] for name in _TEXTS if name in turn}
    if texts.get("response") == texts.get("action"):
        texts.pop("response", None)
    return {"seat": seat} | {name: shortened(text, most) if most else text for name, text in texts.items()}


def _rounded(values: Any) -> list[float | None]:
    return [float(f"{value:.6g}") if isfinite(value) else None for value in values]


def _sampling_note(
    batches: Sequence[Batch], read: int, shown: Sequence[Mapping[str, Any]], muted: Sequence[str]
) -> str:
    total, rows = sum(len(batch.episodes) for batch in batches), sum(len(batch.episodes.steps) for batch in batches)
    notes = [f"All {counted(total, 'episode')}." if total > 1 else "One episode."]
    if len(shown) < total:
        among = f" among {read:,} that were read" if read < total else ""
        flagged = f"those with the worst signals{among}, and " if any(_harm(x["points"], muted) for x in shown) else ""
        notes = [
            f"A sample of {len(shown):,} of {total:,} episodes ({rows:,} rows): {flagged}groups drawn at random. "
            f"Advantages were computed on all {total:,}."
        ]
    if any(episode["length"] > MOST_TURNS for episode in shown):
        notes.append(f"Of a long episode, the first and last {MOST_TURNS // 2} turns are shown.")
    if any("characters left out" in turn.get(name, "") for x in shown for turn in x["turns"] for name in _TEXTS):
        notes.append(f"Long texts are cut to {MOST_CHARACTERS:,} characters or fewer, in the middle.")
    return " ".join(notes)
