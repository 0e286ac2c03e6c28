"""Playing episodes with hints, wherever those come from, and adding them to a batch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from sparring.credit.tokens import token_counts
from sparring.learn.sources.base import TrainedPolicy
from sparring.learn.sources.rollouts import RolloutBatch, RolloutPlan
from sparring.play.config import EpisodeSpec
from sparring.play.episode import Episode
from sparring.play.runner import play_out, report_failures
from sparring.play.tabulation import rows_of, tabulate
from sparring.policies.base import HasPrompts
from sparring.policies.hinted import Hint, Hinted, Progress, wrapper_for
from sparring.policies.wrappers import spent
from sparring.tables import Floats

Try = tuple[EpisodeSpec, Mapping[str, Hint]]  # an episode to play, with a hint for each agent that gets one


def play_hinted(tries: Sequence[Try], plan: RolloutPlan, trained: Sequence[TrainedPolicy]) -> list[Episode]:
    """The ended episodes, in order. Each needs a number that no other of the batch has, as its seeds come from that."""
    wrappers: dict[tuple[int, type[Hinted]], Hinted] = {}
    specs = []
    for spec, hints in tries:
        policies = dict(spec.policies)
        for agent, hint in hints.items():
            label, student = policies[agent]
            kind = wrapper_for(student, hint)
            policies[agent] = label, wrappers.setdefault((id(student), kind), kind(student))
        specs.append(spec._replace(policies=policies, memories={agent: Progress(x) for agent, x in hints.items()}))
    episodes = play_out(specs, plan.rollout_config, forkable=plan.forkable)
    for episode, (spec, _) in zip(episodes, tries, strict=True):
        episode.spec = spec  # what a column provider plays from it gets no hint
    for each in trained:
        score_forced(episodes, each)
    return episodes


def with_hinted(
    batch: RolloutBatch, episodes: Sequence[Episode], extra: Sequence[Episode], trained: Sequence[TrainedPolicy]
) -> RolloutBatch:
    """The batch with these episodes in place of its own. `extra` is all that was played after its first tries.

    Its returns stay those of the first tries, which had no help.
    """
    report_failures(extra, len(batch.first_tries) + len(extra))
    steps = tabulate(episodes).steps
    forced = steps.arrow["forced"].fill_null(0) if "forced" in steps else np.zeros(len(steps), np.int64)
    steps = steps.with_columns({"hinted": steps.flag("hinted"), "forced": forced})
    names = {student.name for student in trained}
    rows = [(row, said) for episode in extra for row, said in zip(episode.rows, episode.columns, strict=True)]
    own = spent(said for row, said in rows if row["policy"] in names)
    hinted = [episode for episode in episodes if any(said.get("hinted") for said in episode.columns)]
    metrics = {**batch.metrics, "hints/episodes": len(hinted), "hints/extra_decisions": own["calls"]}
    if any(isinstance(student.policy, HasPrompts) for student in trained):
        metrics["hints/extra_tokens"] = own["output_tokens"]
    if returns := returns_of(hinted, trained):
        metrics["hints/return"] = fmean(returns)
    if cost := spent(said for _, said in rows).get("cost"):
        metrics["cost"] = metrics.get("cost", 0.0) + cost
    return replace(batch, episodes=list(episodes), steps=steps, metrics=metrics)


def students_in(spec: EpisodeSpec, trained: Sequence[TrainedPolicy]) -> list[str]:
    """The agents that trained policies play."""
    return [agent for agent, (label, _) in spec.policies.items() if any(label == own.name for own in trained)]


def returns_of(episodes: Sequence[Episode], trained: Sequence[TrainedPolicy]) -> list[float]:
    """For each episode that did not fail, the mean return of its trained agents."""
    sound = [episode for episode in episodes if not episode.failed]
    return [fmean(episode.earned[agent] for agent in students_in(episode.spec, trained)) for episode in sound]


def score_forced(episodes: Sequence[Episode], student: TrainedPolicy) -> None:
    """Give what was forced the student's own log-probabilities and entropies, so that its ratio starts at 1."""
    import torch

    episodes = [episode for episode in episodes if not episode.failed]
    places = [(episode, row["turn"]) for episode in episodes for row in episode.rows]
    forced = np.array([e.rows[t]["policy"] == student.name and "forced" in e.columns[t] for e, t in places], bool)
    if not forced.any():
        return
    own, rows = rows_of(tabulate(episodes).steps, student.name)
    steps = own.take(forced[rows])
    counts = token_counts(steps)
    scores = np.zeros((2, counts.sum()))
    with torch.no_grad():
        for positions, *both in student.policy.score(steps):
            scores[:, positions] = torch.stack(both).double().cpu().numpy()
    for index, part in zip(np.flatnonzero(forced), np.split(scores, counts.cumsum()[:-1], axis=1), strict=True):
        episode, turn = places[index]
        episode.columns[turn] = _scored(episode.columns[turn], part)


def _scored(columns: Mapping[str, Any], scores: Floats) -> dict[str, Any]:
    """From [2, positions]. What the sampler gave for the rest of a reply stands."""
    logprobs, entropies = scores[:, : columns["forced"]].tolist()
    if "tokens" not in columns:
        return {**columns, "logprob": logprobs[0], "entropy": entropies[0]}
    logprobs += columns["token_logprobs"]
    scored = {**columns, "logprob": sum(logprobs), "token_logprobs": logprobs}
    if "token_entropies" in columns:
        entropies += columns["token_entropies"]
        scored |= {"entropy": sum(entropies), "token_entropies": entropies}
    return scored
