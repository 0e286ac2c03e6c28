"""The episode viewer's data, within the size that a page may have, and links into it."""

from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlencode

import numpy as np

from sparring.arena.slices import NO_VALUE
from sparring.report.credited import WITHIN_GROUPS, CreditedEpisodes
from sparring.report.episodes import MOST_TURNS, Episodes
from sparring.report.selection import Candidate, Selection, read
from sparring.report.shown import Fitted, fitted
from sparring.report.text import counted
from sparring.report.triage import KINDS

_BYTES, _EPISODE_BYTES = 4_000_000, 300_000
_MISSES = 10  # bundles that no longer fit, after which the page counts as full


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
    selection = Selection(batches, seed, evaluation=evaluation)
    names = [] if evaluation else _estimators(batches)
    shown = list(_fitting(read(batches[-1], [*dict.fromkeys(map(int, pinned))]), selection, names))
    scales = {name: max(batch.credits[name].scale for batch in batches) for name in names}
    return {
        "note": " ".join(filter(None, [source, *_sampling_notes(batches, selection, shown, evaluation)])),
        "data": {
            "estimators": [{"name": x, "meaning": batches[-1].credits[x].meaning, "scale": scales[x]} for x in names],
            "evaluation": evaluation,
            "noValue": NO_VALUE,
            "kinds": KINDS,
            "muted": selection.muted,
            "episodes": [own.episode for own in shown],
        },
    }


def _estimators(batches: Sequence[CreditedEpisodes]) -> list[str]:
    credited = [x for x in batches if any(np.isfinite(credit.values).any() for credit in x.credits.values())]
    idle = WITHIN_GROUPS if all(batch.alone for batch in credited or batches) else ()  # a run's evaluations have none
    return [name for name in batches[-1].credits if name not in idle and all(name in x.credits for x in batches)]


def _fitting(pinned: Sequence[Candidate], selection: Selection, estimators: Sequence[str]) -> Iterator[Fitted]:
    bundles = list(selection.bundles(pinned))
    left, misses, share = _BYTES, 0, _BYTES // (len(pinned) + sum(map(len, bundles)))
    for candidate in pinned:
        own = fitted(candidate, estimators, share, min(_EPISODE_BYTES, _BYTES // len(pinned)))
        left -= own.size
        yield own
    for bundle in bundles:
        together = [fitted(candidate, estimators, share, max(share, _EPISODE_BYTES)) for candidate in bundle]
        if (size := sum(own.size for own in together)) <= left:
            left -= size
            yield from together
        elif (misses := misses + 1) == _MISSES:
            return


def _sampling_notes(
    batches: Sequence[CreditedEpisodes], selection: Selection, shown: Sequence[Fitted], evaluation: bool
) -> Iterator[str]:
    total, rows = sum(len(batch) for batch in batches), sum(len(batch.steps) for batch in batches)
    if len(shown) == total:
        yield f"All {counted(total, 'episode')}." if total > 1 else "One episode."
    else:
        among = f" among {len(selection.pool):,} that were read" if len(selection.pool) < total else ""
        flagged = evaluation or any(selection.harm(own.episode["points"]) for own in shown)
        worst = f"those with the {'lowest returns' if evaluation else 'worst signals'}{among}, and " if flagged else ""
        yield f"A sample of {len(shown):,} of {total:,} episodes ({rows:,} rows): {worst}groups drawn at random."
        yield "" if evaluation else f"Advantages were computed on all {total:,}."
    if any(own.episode["length"] > MOST_TURNS for own in shown):
        yield f"Of a long episode, the first and last {MOST_TURNS // 2} turns are shown."
    if any(own.cut for own in shown):
        yield "Long texts are cut in the middle."
