"""The teacher of on-policy distillation, which says how likely it finds what the student has sampled."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import compress
from string import Formatter
from typing import Any

import numpy as np
import pyarrow as pa

from sparring.core.errors import SparringError
from sparring.credit.tokens import Tokens
from sparring.games import Game, View
from sparring.games.base import name_of
from sparring.games.tasks.rows import spelling
from sparring.games.tasks.views import fill
from sparring.learn.config import TeacherSettings
from sparring.learn.sources.base import TrainedPolicy
from sparring.learn.sources.episode_facts import Place, task_row
from sparring.learn.sources.judge import Judge
from sparring.learn.sources.rollouts import RolloutPlan, RolloutWrapper
from sparring.play.episode import Episode
from sparring.play.views import after_news
from sparring.policies import Policy, Request, load_policy
from sparring.policies.base import HasProbabilities, HasStates, forget, knows_probabilities
from sparring.policies.loading import describe_policy, label
from sparring.tables import Floats, Steps

LEAST_CHANCE = 1e-6  # for an action that a teacher never takes, whose log-probability would be infinite
_SETTING = "teacher.context"
_Teacher = Callable[[Steps, Sequence[str], Sequence[View]], Floats]  # from rows, with their hints and views


class WithViews(RolloutWrapper):
    """Has every row record its view, from which a teacher learns what the student saw."""

    def plan(self, update: int, games: Sequence[Game]) -> RolloutPlan:
        plan = self.source.plan(update, games)
        return replace(plan, specs=[spec._replace(features=True) for spec in plan.specs])


class Teachers:
    """A recipe's `[teacher]`, loaded for each game.

    Attributes:
        resolved: Its settings, with the policy and the judge written out.
    """

    def __init__(self, settings: TeacherSettings, games: Sequence[Game]) -> None:
        self._settings, self.resolved = settings, settings.model_dump(exclude={"policy", "judge"})
        self._judge = None if settings.judge is None else Judge(settings)
        if self._judge:
            self.resolved["judge"] = self._judge.resolved
        self._policies: dict[str, Policy | None] = dict.fromkeys(map(name_of, games))
        if settings.policy is not None:
            first = load_policy(settings.policy, games[0])
            spec = first if isinstance(first, HasStates) else settings.policy  # one language model does for all games
            loaded = [first, *(load_policy(spec, game) for game in games[1:])]
            self._policies = dict(zip(self._policies, loaded, strict=True))
            self.resolved["policy"] = describe_policy(first, settings.policy)

    def given_to(self, student: TrainedPolicy) -> TrainedPolicy:
        distinct = {id(policy): policy for policy in self._policies.values()}
        teachers = {key: self._teacher(policy, student) for key, policy in distinct.items()}
        by_game = {name: teachers[id(policy)] for name, policy in self._policies.items()}
        return replace(student, teacher=partial(self._columns, by_game, verdicts="verdict" in student.needs))

    def _columns(
        self, by_game: Mapping[str, _Teacher], steps: Steps, places: Sequence[Place], *, verdicts: bool
    ) -> dict[str, Any]:
        """A row that is not graded keeps its sampled log-probabilities, so the teacher's term is 0 there."""
        context = {x: hint_for(x, self._settings.context) for x in dict.fromkeys(episode for episode, _ in places)}
        hints, columns = [context[episode] for episode, _ in places], dict[str, Any]()
        if self._judge:
            judgements = self._judge(places, verdicts=verdicts)
            hints = [f"{hint}\n{said.hint}".strip() for hint, said in zip(hints, judgements, strict=True)]
            columns["teacher_hint"] = pa.array([said.hint or None for said in judgements], pa.string())
            if verdicts:
                columns["verdict"] = [said.verdict for said in judgements]
        always = self._settings.policy is not None and not self._judge
        graded, views = np.array([always or bool(hint) for hint in hints]), [*_views(steps)]
        tokens = Tokens(steps, "tokens")
        scores = (tokens["token_logprobs"] if "tokens" in steps else steps["logprob"]).astype(float)
        for name, teacher in by_game.items():
            if (own := graded & (steps["game"] == name)).any():
                scores[own[tokens.row]] = teacher(steps.take(own), [*compress(hints, own)], [*compress(views, own)])
        totals = np.bincount(tokens.row, scores, len(steps))
        return columns | {"teacher_logprob": totals, "teacher_token_logprobs": tokens.lists(scores)}

    def _teacher(self, policy: Policy | None, student: TrainedPolicy) -> _Teacher:
        if isinstance(student.policy, HasStates) and (policy is None or isinstance(policy, HasStates)):
            return _ModelTeacher(policy, student)
        if policy is None or self._settings.context:
            text = _SETTING if self._settings.context else "A judge's hint"
            raise SparringError(f"{text} is text for a prompt, so student and teacher must be language models.")
        if not knows_probabilities(policy):
            raise SparringError(
                f"The teacher {label(self._settings.policy)} does not say how likely each action is, so it cannot "
                "grade the student's. To clone its play, name it as warm_start.teacher or data.policy."
            )
        return _ActionTeacher(policy, student.policy)


class _ModelTeacher:
    """A language model teaches another. Without a `policy` it is the reference."""

    def __init__(self, policy: Any, student: TrainedPolicy) -> None:
        from sparring.policies.lm.teaching import Grader  # needs Transformers

        self._policy, self._weights = policy, student.weights
        model: Any = student.policy
        self._grader = Grader(policy or model, model, moves=policy is None and student.weights.reference_moves)

    def __call__(self, steps: Steps, hints: Sequence[str], views: Sequence[View]) -> Floats:
        if self._policy:
            forget(self._policy)
        with nullcontext() if self._policy else self._weights.scoring_as_reference():
            return self._grader(steps, hints, [view.tools for view in views])


class _ActionTeacher:
    """Any policy with a probability for each listed action teaches a student that picks among them."""

    def __init__(self, policy: HasProbabilities, student: Any) -> None:
        if getattr(student, "mode", None) == "reason":
            raise SparringError("A student in reason mode writes freely, so its teacher must be a language model.")
        self._policy, self._student = policy, student

    def __call__(self, steps: Steps, hints: Sequence[str], views: Sequence[View]) -> Floats:
        requests = [Request(view=view, agent=agent) for view, agent in zip(views, steps["agent"], strict=True)]
        if not all(request.view.actions for request in requests):
            raise SparringError("This game does not list its actions, so student and teacher must be language models.")
        forget(self._policy)
        rows = steps.arrow.select([name for name in ("legal", "action", "tokens") if name in steps]).to_pylist()
        answers = zip(rows, self._policy.probabilities(requests), strict=True)
        return np.concatenate([self._logprobs(row, np.maximum(chances, LEAST_CHANCE)) for row, chances in answers])

    def _logprobs(self, row: Mapping[str, Any], chances: Floats) -> Floats:
        if "tokens" not in row:
            return np.log(chances[[row["legal"].index(row["action"])]] / chances.sum())
        from sparring.policies.lm.teaching import token_by_token

        return token_by_token(self._student, row, chances)


def hint_for(episode: Episode, template: str) -> str:
    """The template, filled from the row that the episode posed. There is none where a field that it names is empty."""
    try:
        names = [name for _, name, _, _ in Formatter().parse(template) if name is not None]
    except ValueError:
        names = []  # `fill` says what is wrong
    row = task_row(episode, _SETTING, "Write a brace as {{ or }}.") if names else {}
    hint = fill(_SETTING, template, row)
    return "" if any(row[spelling(row, name) or name] in (None, "") for name in names) else hint


def _views(steps: Steps) -> Iterator[View]:
    """Each row's view. The rows are in the order of play, and `view` has what is new since the last valid one."""
    names = [name for name in ("observation", "legal", "features", "view") if name in steps]
    rows, earlier = steps.arrow.select(names).to_pylist(), dict[int, View]()
    for row, trajectory, invalid in zip(rows, steps.trajectories(), steps.flag("invalid"), strict=True):
        told = after_news(earlier.get(trajectory, View(observation="")), row.get("view"))
        view = replace(
            told, observation=row["observation"], actions=row.get("legal"), features=row.get("features") or ()
        )
        if not invalid:
            earlier[trajectory] = view
        yield view
