"""A run's configuration: the keys of a recipe, how settings override them, and which a resume may change."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from sparring.arena.matches import EvaluationSettings
from sparring.core import registry
from sparring.core.errors import SparringError, unknown
from sparring.core.io import check_version, read_toml
from sparring.core.seeding import derive
from sparring.core.specs import anchored, assign, each_text, file_in, flatten, texts_in, with_file
from sparring.games import Game
from sparring.learn.hint_settings import HintSettings
from sparring.learn.replay_settings import ReplaySettings
from sparring.play.config import EpisodeSpec, PolicyMapping, RolloutConfig, episode_specs
from sparring.policies.api.address import refuse_keys
from sparring.policies.loading import in_place_of
from sparring.runs import Run
from sparring.runs.folder import CONFIG, VERSION

# These do not change what is learnt, so a resumed run may change them.
_STORAGE = ("checkpoint_every", "steps_every", "keep_checkpoints", "keep_steps", "track")
FREE_ON_RESUME = ("updates", *_STORAGE, "evaluate.every", "timeout", "max_cost", "fsdp")
MEMORY_SETTINGS = ("token_budget", "kv_budget", "trunk_cache_mb", "gradient_checkpointing")  # a language model's


class RoleSettings(BaseModel):
    """A `[roles.NAME]` table: agents with a policy of their own.

    Attributes:
        agents: The agents that share the role's policy. By default the one that has the role's name.
        policy: By default a separate copy of the run's. A table without a `kind` changes that copy's settings.
        train: By default a copy is trained, and a policy that the role names is frozen.
        learner: Settings that are laid over those of the run's learner.
    """

    model_config = registry.STRICT
    agents: list[str] = []
    policy: Any = None
    train: bool | None = None
    learner: dict[str, Any] = {}


class PoolSettings(BaseModel):
    """The `[pool]` table of a recipe. The modes follow UnstableBaselines' code, with Bradley-Terry for TrueSkill.

    Attributes:
        mode: Who is drawn. `mirror`: the current policy. `fixed`: a fixed player. `lagged`: an active checkpoint.
            `random`: either. `match-quality`: another active member, in proportion to 4p(1 - p), where p is the
            chance of beating it. `ts-dist`: the same with weight 1 - its gap in rating / the sum of all gaps.
            `psro`: any checkpoint or fixed player, by the mixture that `meta_solver` finds for its seat.
        fixed: Policies that never change. They are always active.
        every: A checkpoint joins after this many updates.
        active: How many checkpoints can be drawn, the current policy among them: the newest, or in the modes
            that go by rating the closest.
        size: In those modes, the closest are sought among the newest and so many more, spread over the run.
        share: Of the groups, that draw an opponent at all. The others are self-play.
        meta_solver: Of `psro`. `nash`: the equilibrium of the members' payoff table. `uniform`: fictitious play.
        payoff_episodes: For each entry of that table, where it cannot be exact.
    """

    model_config = registry.STRICT
    mode: Literal["mirror", "fixed", "lagged", "random", "match-quality", "ts-dist", "psro"] = "random"
    fixed: list[Any] = []
    every: PositiveInt = 10
    active: PositiveInt = 5
    size: PositiveInt = 50
    share: Annotated[float, Field(ge=0, le=1)] = 1.0
    meta_solver: Literal["nash", "uniform"] = "nash"
    payoff_episodes: PositiveInt = 200

    @model_validator(mode="after")
    def _settings_suit_the_mode(self) -> Self:
        for key in ("active", "size", "share") if self.mode == "psro" else ("meta_solver", "payoff_episodes"):
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"pool.{key} has no effect in the mode {self.mode}")
        if self.mode == "fixed" and not self.fixed:
            raise ValueError("the mode fixed needs players in pool.fixed")
        if self.mode in ("mirror", "lagged") and self.fixed:
            raise ValueError(f"the mode {self.mode} never draws the players in pool.fixed; the mode random does")
        return self


class HorizonSettings(BaseModel):
    """The `[horizon]` table: a turn limit that grows, as in ScalingInter-RL (arXiv:2509.08755).

    Attributes:
        limits: The turn limits in order. The last stays. Evaluation keeps to `max_turns`.
        every: Each holds for this many updates.
    """

    model_config = registry.STRICT
    limits: Annotated[list[PositiveInt], Field(min_length=1)]
    every: PositiveInt

    def limit_at(self, update: int) -> int:
        """The limit at an update, counted from 0."""
        return self.limits[min(update // self.every, len(self.limits) - 1)]


class StageSettings(BaseModel):
    """One stage of `[[action_curriculum]]`, which unlocks the trained agents' moves by stages (arXiv:2604.00076).

    It follows the authors' README for the stages, and the rest is ours. Values carry over. Locked moves are masked in
    targets too, so a replay buffer is emptied when a stage begins. The schedule of `epsilon` runs anew over each stage,
    or a new move would hardly be tried. Evaluation has all moves. The last stage lasts to the end of the run.

    Attributes:
        moves: All that the stage allows. By default every move.
        updates: It ends after so many.
        min_return: It ends sooner, once a batch's mean return reaches this. That includes what exploration costs.
    """

    model_config = registry.STRICT
    moves: list[str] = []
    updates: PositiveInt | None = None
    min_return: float | None = None


class WarmStartSettings(BaseModel):
    """The `[warm_start]` table: the run begins with SFT on a teacher's actions.

    Attributes:
        teacher: Any policy. It plays the trained agents.
        updates: How many of the run's updates are SFT.
        learning_rate: By default that of the learner's first update.
        epsilon: The share of the teacher's listed actions that are replaced by random ones.
        min_return: The teacher is imitated only where its return is at least this.
    """

    model_config = registry.STRICT
    teacher: Any
    updates: NonNegativeInt
    learning_rate: PositiveFloat | None = None
    epsilon: Annotated[float, Field(ge=0, le=1)] = 0.0
    min_return: float | None = None


def _as_table(given: Any, main: str) -> dict[str, Any]:
    """A table for which a bare value is short: that value is its key `main`."""
    if not isinstance(given, Mapping):
        return {main: given}
    return {main if key == "kind" else key: value for key, value in given.items()}  # see specs.assign


class TeacherSettings(BaseModel):
    """The `[teacher]` table: who grades the student's own actions, for `distill`. A bare name is short for `policy`.

    Attributes:
        policy: A language model with the student's tokenizer, or any policy with probabilities. By default the
            reference, the student as training found it, which needs a `context` to know more than the student.
        context: Text that only the teacher's prompt has, in which `{field}` stands for a field of the task's row.
        judge: A policy, or a function of `reply` and `next_observation`. It gives each reply a verdict, and perhaps a
            hint for the teacher's prompt. The teacher then grades only the replies for which it was told something.
        votes: How often the judge is asked. The commonest verdict counts, and the longest hint.
        judge_last: Also judge a reply that nothing followed, with an empty `next_observation`.
    """

    model_config = registry.STRICT
    policy: Any = None
    context: str = ""
    judge: Any = None
    votes: PositiveInt = 1
    judge_last: bool = False

    @model_validator(mode="before")
    @classmethod
    def _bare_policy(cls, teacher: Any) -> Any:
        return _as_table(teacher, "policy")

    @model_validator(mode="after")
    def _knows_more(self) -> Self:
        if self.judge is None and (self.votes > 1 or self.judge_last):
            raise ValueError("`votes` and `judge_last` are for a `judge`")
        if self.policy is None and self.judge is None and not self.context.strip():
            raise ValueError("name a `policy`, or give the student's own model a `context` or a `judge`")
        return self


class ExaminerSettings(BaseModel):
    """The `[examiner]` table: a curriculum that learns how hard each group's task should be.

    Attributes:
        setting: The game's setting that it picks, such as `hops`. Evaluation keeps to the game as it was given.
        values: What it picks from.
        min_return: An episode with at least this return is a success.
        rate: The share of the way that a value's mean reward goes towards that of each new group.
        temperature: Of the softmax over those means.
    """

    model_config = registry.STRICT
    setting: str
    values: Annotated[list[Any], Field(min_length=2)]
    min_return: float = 1.0
    rate: Annotated[float, Field(gt=0, le=1)] = 0.1
    temperature: PositiveFloat = 0.1


class DataSettings(BaseModel):
    """The `[data]` table: steps to learn from. A bare file name is short for its `path`.

    Attributes:
        path: A step table, or a frame.
        columns: Our names to the table's.
        policy, episodes: Without a `path`, this policy plays so many episodes first. Those of a list take turns.
        held_out: This share of the episodes, or of the prompts of preference pairs, is only used to measure their
            likelihood, at each evaluation.
        patience: Stop once that has not risen for so many evaluations. It then also picks the best checkpoint.
        resets: This share of the training episodes begins at a demonstrated state, with its clock.
    """

    model_config = registry.STRICT
    path: Any = None
    columns: dict[str, str] = {}
    policy: Any = None
    episodes: PositiveInt = 100
    held_out: Annotated[float, Field(ge=0, lt=1)] = 0.0
    patience: NonNegativeInt = 0
    resets: Annotated[float, Field(ge=0, le=1)] = 0.0

    @model_validator(mode="before")
    @classmethod
    def _bare_path(cls, data: Any) -> Any:
        return _as_table(data, "path")

    @model_validator(mode="after")
    def _can_stop(self) -> Self:
        if self.patience and not self.held_out:
            raise ValueError("patience needs some episodes to judge by: set data.held_out, as to 0.2")
        return self


class Config(RolloutConfig):
    """All that defines a run. The keys of `RolloutConfig` are top-level ones too.

    Attributes:
        game: One game, or a list whose members take turns group by group. With `data` there need be none.
        data: Demonstrations or logs, for the learners that take them.
        policy: What is trained. It plays every agent that no role takes.
        learner: How it is trained.
        roles: Agents with policies of their own, by name.
        rewards: For an agent, the weights of agents' rewards and of the game's metrics that it is trained on.
        transforms: One reward transform, such as `novelty` or `file.py:Class`, or a list that is applied in order.
        action_curriculum: A list of stages.
        max_cost: The most that API policies may spend over the whole run, resumes included.
        seed: The root of all the run's randomness.
        updates: How many batches to learn from.
        episodes: How many are played for each batch.
        segment: An update takes only this many steps of each episode, and the next goes on from there. 0: all.
        group_size: How many episodes share one seed or task. An estimator that compares them, such as `grpo`, refuses
            1, and its default is the divisor of `episodes` nearest to 8.
        resample: Play a group again with a new seed, up to this many times, while all of its returns are equal.
            The metrics are those of the first try.
        hindsight: An off-policy learner also gets each episode as a try at a task whose goal it happened to meet.
        graph: Play an enumerable game as arrays on its graph, where every policy gives its probabilities. `auto` does
            so if it can, and if there are no more distinct views than `episodes`. `true` says why it cannot.
        exploration: On the graph, one trained agent in each episode takes this share of its actions at random.
            Importance weights make up for it, so states that the policy avoids are still learnt.
        exact_gradient: On the graph, learn from the exact advantage of every action, in place of episodes and an
            estimator. It tells a bad rule from noise.
        max_staleness: Above 0, a language model's rollouts overlap its updates. They wait rather than be more than so
            many versions old when they are learnt from.
        fsdp: Under a launcher, shard each trained model over the processes. In one process it changes nothing.
        checkpoint_every: Keep a checkpoint after this many updates. The first, best and last are kept anyway.
        steps_every: Store the step table after every so many updates, and after the last. 0: only the last.
            An evaluation's episodes stay likewise, and so do the first one's.
        keep_checkpoints, keep_steps: Past so many of those, they are thinned out evenly over the run. 0: never.
        track: Where the metrics go as well: `tensorboard`, `wandb`, or a list of both.
    """

    game: list[Any] | None = None
    data: DataSettings | None = None
    policy: Any = None
    learner: Any = "policy-gradient"
    roles: dict[Annotated[str, Field(pattern=r"^[\w-]+$")], RoleSettings] = Field(default_factory=dict)
    rewards: dict[str, dict[str, float]] = Field(default_factory=dict)
    transforms: list[Any] | None = None
    pool: PoolSettings | None = None
    horizon: HorizonSettings | None = None
    action_curriculum: list[StageSettings] = Field(default_factory=list)
    replay: ReplaySettings | None = None
    warm_start: WarmStartSettings | None = None
    teacher: TeacherSettings | None = None
    examiner: ExaminerSettings | None = None
    hints: HintSettings | None = None
    max_cost: NonNegativeFloat | None = None
    seed: int = 0
    updates: NonNegativeInt = 100
    episodes: PositiveInt = 256
    segment: NonNegativeInt = 0
    group_size: PositiveInt = 1
    resample: NonNegativeInt = 0
    hindsight: bool = False
    graph: bool | Literal["auto"] = "auto"
    exploration: Annotated[float, Field(ge=0, le=1)] = 0.0
    exact_gradient: bool = False
    max_staleness: NonNegativeInt = 0
    fsdp: bool = False
    checkpoint_every: PositiveInt = 50
    steps_every: NonNegativeInt = 1
    keep_checkpoints: NonNegativeInt = 10
    keep_steps: NonNegativeInt = 100
    track: list[Literal["tensorboard", "wandb"]] = Field(default_factory=list)
    evaluate: EvaluationSettings = EvaluationSettings()

    @property
    def warm_updates(self) -> int:
        return self.warm_start.updates if self.warm_start else 0

    @property
    def patience(self) -> int:
        return self.data.patience if self.data else 0

    @property
    def resets(self) -> float:
        return self.data.resets if self.data else 0.0

    @property
    def needs_graph(self) -> str | None:
        """The first setting under which the run must play on its game's graph."""
        asked = {"exact_gradient": self.exact_gradient, "exploration": self.exploration, "graph": self.graph is True}
        return next((f"`{key}`" for key, value in asked.items() if value), None)

    def evaluates_after(self, update: int) -> bool:
        every = self.evaluate.every
        return every > 0 and (update % every == 0 or update in (self.warm_updates, self.updates))

    def training_specs(
        self, games: Sequence[tuple[Game, PolicyMapping]], count: int, group_size: int, first: int, path: str = "train"
    ) -> list[EpisodeSpec]:
        """So many episodes from the number `first` on, with seeds from this path, and never a held-out task."""
        seed = derive(self.seed, path)
        return episode_specs(games, count, group_size, seed, first, tasks=self.evaluate.training_tasks)

    @field_validator("game", mode="before")
    @classmethod
    def _one_or_more(cls, game: Any) -> Any:
        if game == []:
            raise ValueError("name at least one game")
        return game if isinstance(game, list | tuple) else [game]

    @field_validator("transforms", mode="before")
    @classmethod
    def _one_transform(cls, transforms: Any) -> Any:
        return transforms if isinstance(transforms, list | tuple | None) else [transforms]

    @field_validator("action_curriculum")
    @classmethod
    def _stages_end(cls, stages: list[StageSettings]) -> list[StageSettings]:
        if not all(stage.updates for stage in stages[:-1]):
            raise ValueError("each stage but the last needs its `updates`")
        if stages and (stages[-1].updates or stages[-1].min_return is not None):
            raise ValueError("the last stage lasts to the end of the run, so it takes no `updates` or `min_return`")
        return stages

    @field_validator("track", mode="before")
    @classmethod
    def _one_name(cls, track: Any) -> Any:
        return [track] if isinstance(track, str) else track

    @model_validator(mode="after")
    def _whole_groups(self) -> Self:
        if self.episodes % self.group_size:
            raise ValueError(f"episodes ({self.episodes}) must be a multiple of group_size ({self.group_size})")
        return self

    @model_validator(mode="after")
    def _something_to_learn_from(self) -> Self:
        if not self.game and not (self.data and self.data.policy is None):
            raise ValueError("name a `game`, or a file as `data`")
        if self.patience and not self.evaluate.every:
            raise ValueError("data.patience counts evaluations, so evaluate.every cannot be 0")
        return self

    @field_validator("learner")
    @classmethod
    def _default_kind(cls, learner: Any) -> Any:
        return {"kind": "policy-gradient", **learner} if isinstance(learner, Mapping) else learner


def read_recipe(recipe: str | Path | Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(recipe, Mapping):
        return dict(recipe)
    if not isinstance(recipe, str | PathLike):
        raise SparringError('A game is no recipe. Give it to one, as in train("tool-lm", settings={"game": game}).')
    path = registry.recipes().get(str(recipe), Path(recipe).expanduser())
    if path.suffix != ".toml" and not path.is_file():
        named_game = re.search(r"\w\w:", str(recipe))  # as in file.py:Class or gym:Taxi-v4
        raise _game_for_recipe(recipe) if named_game else unknown("recipe", str(recipe), registry.recipes())
    table = read_toml(path)
    if "data" in table and not {"game", "learner"} & table.keys():
        raise _game_for_recipe(recipe)
    check_version(path, {"version": VERSION, **table}, VERSION)
    of_a_run = path.name == CONFIG and "version" in table
    return anchored(Run(path.parent).config() if of_a_run else table, path.parent)


def upgraded(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A run's own settings, with each that its release did not have set to what that release did."""
    return {"graph": False, **stored, "evaluate": {"hold_out": 0.0, **stored.get("evaluate", {})}}


def _game_for_recipe(game: str | Path) -> SparringError:
    return SparringError(
        f"{game} is a game, not a recipe. Name a recipe, and add --set {shlex.quote(f'game={game}')}: kuhn-table "
        "trains a table, kuhn-lm a language model, and tool-lm one with tools. `sparring list recipes` has the rest."
    )


def configure(table: Mapping[str, Any], settings: Mapping[str, Any], source: str) -> Config:
    """Lay dotted settings over a recipe, and check the result. `source` names the recipe in a message."""
    for key, value in settings.items():
        table = assign(table, _spelt_out(key, value), in_place_of(table.get(key), value) if key == "policy" else value)
    table = {key: value for key, value in table.items() if key != "version"}
    refuse_keys(table)
    try:
        return Config.model_validate(table)
    except ValidationError as error:
        extra = [problem["loc"] for problem in error.errors() if problem["type"] == "extra_forbidden"]
        cause = _unknown_key(".".join(map(str, extra[0])), table) if extra else registry.explain(error)
        raise SparringError(f"{source}: {cause}") from error


def _unknown_key(key: str, recipe: Mapping[str, Any]) -> SparringError:
    """The error for a misspelt key, which suggests the nearest of all that could stand there."""
    tables: dict[str, type[BaseModel]] = {
        "evaluate": EvaluationSettings,
        "pool": PoolSettings,
        "data": DataSettings,
        "horizon": HorizonSettings,
        "replay": ReplaySettings,
        "warm_start": WarmStartSettings,
        "teacher": TeacherSettings,
        "examiner": ExaminerSettings,
        "hints": HintSettings,
    }
    if key.startswith(("roles.", "action_curriculum.")):
        tables[key.rpartition(".")[0]] = RoleSettings if key.startswith("roles.") else StageSettings
    inner = [f"{table}.{name}" for table, model in tables.items() for name in model.model_fields]
    given = [name for name in flatten(recipe) if name.startswith(("game.", "policy.", "learner."))]
    return unknown("key", key, {*Config.model_fields, *inner, *given})


def _spelt_out(key: str, value: Any) -> str:
    """`data=FILE` is short for `data.path=FILE`, so it leaves the rest of `[data]` as it is. So for `teacher`."""
    bare = not (value is None or isinstance(value, Mapping))
    return {"data": "data.path", "teacher": "teacher.policy"}.get(key, key) if bare else key


def check_unchanged(config: Config, saved: Mapping[str, Any], run: Path) -> None:
    """Refuse to resume under settings other than those that the checkpoint was trained with."""
    now, then = (flatten(x.model_dump(mode="json", fallback=repr)) for x in (config, Config.model_validate(saved)))
    for game in (game for table in (now, then) for game in table["game"] or () if isinstance(game, dict)):
        game.pop("safe_to_repeat", None)  # a permission, which changes nothing that is learnt
    for key in sorted((now.keys() | then.keys()) - set(FREE_ON_RESUME)):
        newly_pinned = key.endswith(".date") and key not in then  # release 0.1.0 did not record a template's date
        of_the_server = re.search(r"\.sampler\.(url|folder|patience)$", key)
        table, _, name = key.rpartition(".")
        of_memory = name in MEMORY_SETTINGS and then.get(f"{table}.kind") == "hf"
        if not (newly_pinned or of_the_server or of_memory or _same(now.get(key), then.get(key))):
            raise SparringError(
                f"{run} was trained with {key} = {then.get(key)!r}, not {now.get(key)!r}. A resume may change only "
                f"{', '.join(FREE_ON_RESUME)} and a language model's budgets. To go on under other settings, start a "
                f"new run with policy={run}."
            )


def _same(now: Any, then: Any) -> bool:
    """Whether two settings are equal, however a path is spelt. A file that has moved may be named where it is."""
    moved = not all(os.path.exists(name) for name in map(file_in, texts_in(then)) if name)  # noqa: PTH110

    def respelt(text: str) -> str:
        name = file_in(text)
        if not name:
            return text
        return with_file(text, Path(Path(name).name) if moved else Path(name).resolve())

    return bool(each_text(now, respelt) == each_text(then, respelt))
