"""The teacher of on-policy distillation, which says how likely it finds what the student has sampled."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from string import Formatter
from typing import Any

import numpy as np

from sparring.core.errors import SparringError
from sparring.credit.tokens import Tokens
from sparring.games import Game, View
from sparring.games.base import close_state, name_of
from sparring.games.tasks.rows import Row, spelling
from sparring.games.tasks.views import fill
from sparring.learn.config import TeacherSettings
from sparring.learn.sources.base import TrainedPolicy
from sparring.learn.sources.rollouts import RolloutPlan, RolloutWrapper
from sparring.play.episode import Episode
from sparring.play.views import after_news
from sparring.policies import Policy, Request, load_policy
from sparring.policies.base import HasProbabilities, HasStates, forget, knows_probabilities
from sparring.policies.loading import describe_policy, label
from sparring.tables import Floats, Steps

LEAST_CHANCE = 1e-6  # for an action that a teacher never takes, whose log-probability would be infinite
_SETTING = "teacher.context"


class WithViews(RolloutWrapper):
    """Has every row record its view, from which a teacher learns what the student saw."""

    def plan(self, update: int, games: Sequence[Game]) -> RolloutPlan:
        plan = self.source.plan(update, games)
        return replace(plan, specs=[spec._replace(features=True) for spec in plan.specs])


class Teachers:
    """A recipe's `[teacher]`, loaded for each game.

    Attributes:
        resolved: Its settings, with the policy written out.
    """

    def __init__(self, settings: TeacherSettings, games: Sequence[Game]) -> None:
        self._settings, self.resolved = settings, settings.model_dump(exclude={"policy"})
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

        def logprobs(steps: Steps, episodes: Sequence[Episode]) -> Floats:
            row = Tokens(steps, "tokens").row
            scores = np.zeros(len(row))
            for name, teacher in by_game.items():
                if (own := steps["game"] == name).any():
                    scores[own[row]] = teacher(steps.take(own), [*compress(episodes, own)])
            return scores

        return replace(student, teacher=logprobs)

    def _teacher(self, policy: Policy | None, student: TrainedPolicy) -> "_ModelTeacher | _ActionTeacher":
        if isinstance(student.policy, HasStates) and (policy is None or isinstance(policy, HasStates)):
            return _ModelTeacher(policy, student, self._settings.context)
        if policy is None or self._settings.context:
            raise SparringError(f"{_SETTING} is text for a prompt, so student and teacher must be language models.")
        if not knows_probabilities(policy):
            raise SparringError(
                f"The teacher {label(self._settings.policy)} does not say how likely each action is, so it cannot "
                "grade the student's. To clone its play, name it as warm_start.teacher or data.policy."
            )
        return _ActionTeacher(policy, student.policy)


class _ModelTeacher:
    """A language model teaches another. Without a `policy` it is the reference, and needs a hint to teach."""

    def __init__(self, policy: Any, student: TrainedPolicy, context: str) -> None:
        from sparring.policies.lm.teaching import Grader  # needs Transformers

        self._policy, self._student, self._context = policy, student, context
        model: Any = student.policy
        self._grader = Grader(policy or model, model)

    def __call__(self, steps: Steps, episodes: Sequence[Episode]) -> Floats:
        hint_of = {episode: hint_for(episode, self._context) for episode in dict.fromkeys(episodes)}
        hints, tools = [hint_of[episode] for episode in episodes], [view.tools for view in _views(steps)]
        if self._policy:
            forget(self._policy)
            return self._grader(steps, hints, tools)
        tokens, hinted = Tokens(steps, "token_logprobs"), np.array([bool(hint) for hint in hints])
        logprobs = tokens["token_logprobs"].copy()
        if hinted.any():
            with self._student.weights.scoring_as_reference():
                graded = self._grader(steps.take(hinted), [*compress(hints, hinted)], [*compress(tools, hinted)])
            logprobs[hinted[tokens.row]] = graded
        return logprobs


class _ActionTeacher:
    """Any policy with a probability for each listed action teaches a student that picks among them."""

    def __init__(self, policy: HasProbabilities, student: Any) -> None:
        if getattr(student, "mode", None) == "reason":
            raise SparringError("A student in reason mode writes freely, so its teacher must be a language model.")
        self._policy, self._student = policy, student

    def __call__(self, steps: Steps, episodes: Sequence[Episode]) -> Floats:
        requests = [Request(view=view, agent=agent) for view, agent in zip(_views(steps), steps["agent"], strict=True)]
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
    row = _task_row(episode) if names else {}
    hint = fill(_SETTING, template, row)
    return "" if any(row[spelling(row, name) or name] in (None, "") for name in names) else hint


def _task_row(episode: Episode) -> Row:
    """An episode that a worker played comes back without its state, so its task is posed once more."""
    played = getattr(episode, "state", None)
    state = episode.spec.game.start(episode.spec.group_seed) if played is None else played
    try:
        if not hasattr(state, "facts"):
            raise SparringError(
                f"{_SETTING} names a field of the task's row, and {name_of(episode.spec.game)} has no rows. "
                "Write a brace as {{ or }}."
            )
        return state.facts()["row"]
    finally:
        if played is None:
            close_state(state)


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
