"""The episode viewer's data: the episodes most worth reading and some at random, with each estimator's advantages."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import zip_longest
from math import isfinite
from typing import Any, NamedTuple
from urllib.parse import urlencode

import numpy as np
import pyarrow as pa

from sparring.core import registry
from sparring.core.errors import SparringError
from sparring.credit.estimator import run
from sparring.report.episodes import MOST_CHARACTERS, MOST_TURNS, TEXTS, Episodes
from sparring.report.page import as_json
from sparring.report.text import counted, shortened
from sparring.report.triage import KINDS, Triaged, triage
from sparring.tables import Floats, Ints, Steps

_READ, _WORK = 2000, 60_000  # the episodes that triage reads, and how many short turns they may be worth
_SHOWN, _BYTES = 300, 4_000_000
_EPISODE_CHARACTERS = 200_000
_TEXTS = ("before", *TEXTS, "after")
RECORDED = "recorded"
ESTIMATORS = {  # only ours, as a folder or a log must not get to name code
    "grpo": "The z-score of the episode's return in its group. All of an agent's turns get the same.",
    "rloo": "The episode's return, minus the mean of the others in its group.",
    "mars": "The reward from this turn on, minus this agent's mean.",
    "gigpo": "The episode's advantage, plus this turn against others in the group that saw the same.",
    "state-baseline": "The reward from this turn on, minus the mean of other episodes that saw the same.",
    "gae": "The critic's TD errors from this turn on.",
    "reinforce": "The reward from this turn on, with no baseline.",
}
WITHIN_GROUPS = ("grpo", "rloo", "gigpo")


class Credit(NamedTuple):
    """One estimator's advantages. `values` has one for each row, which is NaN where there is none."""

    meaning: str
    values: Floats

    @property
    def scale(self) -> float:
        """The size that gets the full colour. The largest would leave all others pale."""
        sizes = np.abs(self.values[np.isfinite(self.values) & (self.values != 0)])
        return float(np.quantile(sizes, 0.95)) if len(sizes) else 0.0


class CreditedEpisodes(Episodes):
    """Episodes with the table's own advantages, and those of each estimator that its columns allow."""

    def __init__(self, steps: Steps, recorded_by: str = "") -> None:
        super().__init__(steps)
        self.credits: dict[str, Credit] = {}
        column = next((name for name in ("advantage", "original_advantage") if has_numbers(steps, name)), None)
        if column:
            counts = self.sound & steps.flag("trained") if "trained" in steps else self.sound
            meaning = f"What training used: {recorded_by}." if recorded_by else f"The table's own column {column}."
            self.credits[RECORDED] = Credit(meaning, np.where(counts, steps[column].astype(float), np.nan))
        for name, meaning in ESTIMATORS.items():
            with suppress(SparringError), np.errstate(all="ignore"):
                advantages = run(registry.build("estimator", name), steps)["advantage"]
                self.credits[name] = Credit(meaning, np.where(self.sound, advantages, np.nan))


def has_numbers(steps: Steps, column: str) -> bool:
    kind = steps.arrow[column].type if column in steps else pa.null()
    numeric = pa.types.is_floating(kind) or pa.types.is_integer(kind)
    return numeric and bool(np.isfinite(steps[column].astype(float)).any())


class _Candidate(NamedTuple):
    batch: CreditedEpisodes
    number: int
    turns: list[dict[str, Any]]
    triaged: Triaged


def viewer_link(batch: Episodes, number: int, beside: int | None = None, **view: Any) -> str:
    """The `href` that opens an episode, perhaps beside another. `view` has more of the address, such as filters."""
    chosen = {"episode": batch.key(number)} | ({} if beside is None else {"beside": batch.key(beside)})
    return "#" + urlencode({"section": "episodes", **chosen, **view}, errors="replace")


def viewer(
    batches: Sequence[CreditedEpisodes],
    seed: int,
    source: str = "",
    *,
    evaluation: bool = False,
    pinned: Sequence[int] = (),
) -> dict[str, Any]:
    """The viewer's data.

    Args:
        source: Says which episodes the batches are, if not all that there were.
        evaluation: Failures come first, and credit is left out.
        pinned: The numbers of the last batch's episodes that must be on the page.
    """
    pools = [_candidates(batch, seed, len(batches)) for batch in batches]
    pool = [candidate for some in zip_longest(*pools) for candidate in some if candidate]
    muted = _normal_play(pool)
    idle = WITHIN_GROUPS if all(batch.alone for batch in batches) else ()
    names = [name for name in batches[-1].credits if name not in idle and all(name in x.credits for x in batches)]
    wanted = _read(batches[-1], np.array([*dict.fromkeys(pinned)])) if len(pinned) else []
    others = [x for x in _chosen(pool, muted) if x.batch is not batches[-1] or x.number not in pinned]
    shown = list(_fitting([*wanted, *others], names))
    scales = {name: max(batch.credits[name].scale for batch in batches) for name in names}
    return {
        "note": f"{source} {_sampling_note(batches, len(pool), shown, muted)}".strip(),
        "data": {
            "estimators": [{"name": x, "meaning": batches[-1].credits[x].meaning, "scale": scales[x]} for x in names],
            "evaluation": evaluation,
            "kinds": KINDS,
            "muted": muted,
            "episodes": shown,
        },
    }


def _candidates(batch: CreditedEpisodes, seed: int, batches: int) -> list[_Candidate]:
    return _read(batch, batch.sample(seed, _READ // batches, _WORK // batches))


def _read(batch: CreditedEpisodes, numbers: Ints) -> list[_Candidate]:
    each = zip(numbers.tolist(), batch.turns(numbers), strict=True)
    return [_Candidate(batch, number, turns, triage(turns)) for number, turns in each]


def _normal_play(pool: Sequence[_Candidate]) -> list[str]:
    """Repeating oneself is no fault where most episodes do it, or where actions are single words, such as `call`."""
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
        size = len(as_json(episode).encode(errors="replace"))
        if size <= left:
            left -= size
            yield episode


def _episode(candidate: _Candidate, estimators: Sequence[str]) -> dict[str, Any]:
    episodes, turns = candidate.batch, _with_context(candidate.batch, candidate.turns)
    rows = [turn["row"] for turn in turns]
    sizes = [len(turn[name]) for turn in turns for name in _TEXTS if name in turn]
    most = _EPISODE_CHARACTERS // len(sizes) if sum(sizes) > _EPISODE_CHARACTERS else None
    players = {turn.get("agent", ""): turn for turn in turns}
    return {
        **{name: turns[0][name] for name in ("episode", "group", "game", "task", "update") if name in turns[0]},
        "key": episodes.key(candidate.number),
        "length": int(episodes.lengths[candidate.number]),
        "failed": bool(episodes.failed[candidate.number]),
        "players": [_player(episodes, turn) for turn in players.values()],
        "turns": [_turn(turn, [*players].index(turn.get("agent", "")), most) for turn in turns],
        "rewards": _rounded(episodes.rewards[rows]),
        "advantages": [_rounded(episodes.credits[name].values[rows]) for name in estimators],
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


def _player(episodes: Episodes, turn: Mapping[str, Any]) -> dict[str, Any]:
    trajectory = episodes.trajectory[turn["row"]]
    own, mean, peers = _rounded([values[trajectory] for values in (episodes.returns, *episodes.peers)])
    return {
        "agent": turn.get("agent", "agent"),
        "policy": turn.get("policy"),
        "return": own,
        "mean": mean,
        "peers": peers,
    }


def _turn(turn: Mapping[str, Any], player: int, most: int | None) -> dict[str, Any]:
    texts = {name: turn[name] for name in _TEXTS if name in turn}
    if texts.get("response") == texts.get("action"):
        texts.pop("response", None)
    return {"player": player} | {name: shortened(text, most) if most else text for name, text in texts.items()}


def _rounded(values: Any) -> list[float | None]:
    return [float(f"{value:.6g}") if isfinite(value) else None for value in values]


def _sampling_note(
    batches: Sequence[CreditedEpisodes], read: int, shown: Sequence[Mapping[str, Any]], muted: Sequence[str]
) -> str:
    total, rows = sum(len(batch) for batch in batches), sum(len(batch.steps) for batch in batches)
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
