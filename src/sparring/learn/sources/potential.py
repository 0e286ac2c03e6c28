"""The column `potential`: how near a language model is to its task's answer, if it is asked for it after each turn."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sparring.core.errors import SparringError, unknown
from sparring.credit.turn.spae import SPAE, step_potential
from sparring.games import Message
from sparring.games.tasks.rows import Row, spelling
from sparring.learn.sources.episode_facts import Place, next_observations, task_row
from sparring.policies.chat.conversation import as_shown
from sparring.tables import Floats
from sparring.tables.cells import decoded


def potentials(model: Any, settings: Any, places: Sequence[Place]) -> Floats:
    """One for each row. `settings` may have those of `spae`. A prompt that does not fit the context keeps the last."""
    answer, choices, question = (getattr(settings, x, getattr(SPAE, x)) for x in ("answer", "choices", "question"))
    episodes = dict.fromkeys(episode for episode, _ in places)
    answers = {x: _answers(task_row(x, "The estimator's `answer`"), answer, choices) for x in episodes}
    seen = {episode: next_observations(episode) for episode in episodes}
    renderer, values, latest = model.chat.renderer, np.zeros(len(places)), dict[tuple[int, str], float]()
    asked = []
    for episode, turn in places:
        system, messages = as_shown(episode.columns[turn]["messages"])
        told = "\n\n".join(filter(None, [seen[episode][turn], question]))
        messages += [Message("assistant", episode.columns[turn]["response"]), Message("user", told)]
        prompt = renderer.render(messages, system=system, direct=True).tokens
        replies = [(*renderer.encode(text), *renderer.ending) for text in answers[episode]]
        fits = len(prompt) + max(map(len, replies)) <= model.chat.limit
        asked.append([(prompt, reply) for reply in replies] if fits else [])
    scored = iter(model.local_sampler.score_batch([pair for pairs in asked for pair in pairs]))
    for index, ((episode, turn), pairs) in enumerate(zip(places, asked, strict=True)):
        trajectory = episode.spec.episode, episode.rows[turn]["agent"]
        if pairs:
            latest[trajectory] = _potential([next(scored) for _ in pairs])
        values[index] = latest.get(trajectory, 0.0)
    return values


def _answers(row: Row, answer: str, choices: str) -> list[str]:
    """The true answer, and then any others that the row lists."""
    key, listed = spelling(row, answer), spelling(row, choices)
    if key is None:
        raise SparringError(f"The estimator's `answer`: {unknown('field', answer, map(str, row))}")
    true = ", ".join(map(str, row[key])) if isinstance(row[key], list) else str(row[key])
    if listed is None or row[listed] in (None, ""):
        return [true]
    options = decoded(row[listed])
    if not isinstance(options, list) or true not in map(str, options):
        raise SparringError(f"The field {listed!r} must be a list that has the answer {true!r}, not {options!r:.80}.")
    return [*dict.fromkeys([true, *map(str, options)])]


def _potential(completions: Sequence[Any]) -> float:
    logprobs = np.array([sum(completion.logprobs) for completion in completions])
    entropy = sum(completions[0].entropies)
    if len(completions) > 1:
        logprobs -= np.logaddexp.reduce(logprobs)
        entropy = -np.exp(logprobs) @ logprobs
    return float(step_potential(np.exp(logprobs[0]), np.exp(-entropy)))
