"""`export`: a trained language model as a folder that other tools load, with its model card."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, PackageLoader, StrictUndefined

import sparring
from sparring.core.errors import SparringError, extras_explained, listed
from sparring.core.io import atomic, read_json
from sparring.core.specs import flatten
from sparring.games import ToolCall, View
from sparring.play.tabulation import rows_of
from sparring.policies.chat.conversation import Chat
from sparring.policies.chat.renderer import Renderer
from sparring.policies.chat.template import NO_THINKING, Template
from sparring.policies.loading import MAIN, expand
from sparring.results import Result
from sparring.runs import Checkpoint, Run, find_checkpoint
from sparring.runs.contents import CARD, CARD_MARK, stands_on
from sparring.runs.export import ExportFolder
from sparring.runs.inputs import pinning, split_run
from sparring.runs.workspace import LOCK
from sparring.tables import Steps

if TYPE_CHECKING:
    from sparring.policies.lm.model import Model

_PLACEHOLDERS = View(rules="RULES.", observation="OBSERVATION", actions=("first", "second"))
_FREE_TEXT = View(rules="SYSTEM PROMPT", observation="MESSAGE")
_WORD = re.compile(r"[\w-]{1,40}|[\w-]+\.py:\w+")
_SECRET = re.compile("key|token|secret|passw|auth", re.IGNORECASE)
_FOR_PLAY = {"mode", "temperature", "max_new_tokens", "history", "keep_reasoning", "thinking_budget", "template_args"}


@dataclass(frozen=True)
class Origin:
    """One role of a checkpoint. `policy` is the table that builds it."""

    checkpoint: Checkpoint
    role: str
    policy: dict[str, Any]

    @property
    def config(self) -> dict[str, Any]:
        """The run's, with this role's own policy and learner."""
        config = self.checkpoint.manifest["config"]
        return config if self.role == MAIN else config | config["roles"][self.role]

    @property
    def run(self) -> Run:
        return Run(self.checkpoint.path.resolve().parent.parent)

    @property
    def base(self) -> tuple[str, str | None]:
        """The model under the adapter, or the one that the whole weights started from, and its revision."""
        path = Path(self.policy["model"], "adapter_config.json")
        if path.is_file():
            adapter = read_json(path)
            return adapter["base_model_name_or_path"], adapter.get("revision")
        return self.config["policy"]["model"], self.config["policy"].get("revision")


def write_card(folder: Path, origin: Origin, model: "Model", *, quote_prompt: bool = False) -> None:
    """The model card is meant to be published, so it names no path and no server."""
    templates = Environment(
        loader=PackageLoader("sparring.learn", "."), undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters |= {"code": _code, "python": repr, "json": json.dumps}
    config, (base, revision) = origin.config, origin.base
    games, local = config.get("game", []), Path(base).is_absolute()
    method, method_settings = _named(config["learner"])
    whole = model.multimodal and (model.has_adapter or model.network.config.model_type == model.base_config.model_type)
    card = templates.get_template("export_card.md.jinja").render(
        mark=CARD_MARK,
        version=sparring.__version__,
        base=_bare(base) if local else base,
        local=local,
        revision=revision,
        adapter=model.has_adapter,
        loader="AutoModelForImageTextToText" if whole else "AutoModelForCausalLM",
        update=origin.checkpoint.update,
        config=config,
        policy=origin.policy,
        for_play=_settings({key: value for key, value in origin.policy.items() if key in _FOR_PLAY}),
        games=[_named(game) for game in (games if isinstance(games, list) else [games])],
        method=method,
        method_settings=method_settings,
        metrics=_metrics(origin),
        example=_example(origin, model, quote=quote_prompt),
    )
    (folder / CARD).write_text(card + "\n", encoding="utf-8")


def _metrics(origin: Origin) -> dict[str, tuple[float, float]]:
    """What evaluation measured before training, and at the checkpoint. A row's other figures are of earlier weights."""
    rows = {row.pop("update"): row for row in origin.run.metrics()}
    first, own = rows.get(0, {}), rows.get(origin.checkpoint.update, {})
    opponents = origin.config["evaluate"]["opponents"]
    labels = opponents if isinstance(opponents, list) else [label for some in opponents.values() for label in some]

    def published(name: str) -> str:
        for label in sorted(labels, key=len, reverse=True):
            name = name.replace(label, _bare(label))
        return name

    return {published(name): (first[name], own[name]) for name in first if name in own}


def _example(origin: Origin, model: "Model", *, quote: bool) -> dict[str, Any]:
    """A prompt of the kind that the model saw in training. With `quote` it is a real one, if the run has kept any."""
    policy, tokenizer, rows = origin.policy, model.tokenizer, _last_rows(origin)
    template = Template(tokenizer, policy.get("template_args", {}), date=policy.get("date"), stops=model.stops)
    row = next((row for row in rows if row.get("legal")), rows[0] if rows else {})
    real = quote and bool(row.get("prompt_tokens"))
    if real:
        messages, tokens, actions = row.get("messages"), row["prompt_tokens"], row.get("legal")
    else:
        view = _PLACEHOLDERS if row.get("legal") or (not row and "game" in origin.config) else _FREE_TEXT
        prompt = Chat(Renderer(template), reason=policy["mode"] == "reason").prompt(view)
        messages, tokens, actions = prompt.messages, list(prompt.tokens), list(view.actions or ())
    chooses = policy["mode"] == "choose" and bool(actions)
    switch = chooses and "enable_thinking" in str(tokenizer.chat_template)
    arguments = (NO_THINKING if switch else {}) | policy.get("template_args", {})
    options = arguments | {"add_generation_prompt": True, "return_dict": False}
    # The messages do not give the prompt where the template was told of tools or of a date, or a thought was closed.
    templated = messages and not template.date and tokens == tokenizer.apply_chat_template(messages, **options)
    return {
        "real": real,
        "messages": messages if templated else None,
        "arguments": arguments,
        "text": tokenizer.decode(tokens),
        "actions": actions,
        "chooses": chooses,
        "ending": list(template.ending),
        "call": template.tool_parser.format_call(ToolCall("search", {"name": "Ann"})),
    }


def _last_rows(origin: Origin) -> list[dict[str, Any]]:
    return [row for path in origin.run.step_files()[-1:] for row in rows_of(Steps.read(path), origin.role)[0].rows()]


def _named(spec: Any) -> tuple[str, list[str]]:
    """The name of a game or a learner, and its settings."""
    table = dict(spec) if isinstance(spec, Mapping) else {"kind": spec}
    return _bare(table.pop("kind")), _settings(table)


def _settings(table: Mapping[str, Any]) -> list[str]:
    """Those that are numbers or single words. Any other text might be private."""
    flat = {key.removesuffix(".kind"): _bare(x) if key.endswith(".kind") else x for key, x in flatten(table).items()}
    return [f"{key}={json.dumps(x)}".replace('"', "") for key, x in flat.items() if _is_public(key, x)]


def _is_public(key: str, value: Any) -> bool:
    if isinstance(value, list):
        return all(_is_public(key, item) for item in value)
    return isinstance(value, int | float) or bool(_WORD.fullmatch(str(value)) and not _SECRET.search(key))


def _bare(name: str) -> str:
    """Without its folders, settings or server."""
    return re.split(r"[/\\]", re.split(r"\(\w+\s*=|@\w+://", name)[0].rstrip("/\\"))[-1]


def _code(text: Any) -> str:
    """As a code span, which no name can break out of, even in a table."""
    return "`" + re.sub(r"[`|\s]", " ", str(text)) + "`"


@dataclass(frozen=True)
class Exported(Result):
    """A model that was written out.

    Attributes:
        path: Its folder.
        update: Of the checkpoint.
        adapter: True for a PEFT adapter, which needs its base model. False for a whole model.
        base_model, revision: What training started from, and its commit if that is on the Hugging Face Hub.
    """

    path: Path
    update: int
    adapter: bool
    base_model: str
    revision: str | None


def export(
    run: str | Path, *, out: str | Path, merge: bool = False, quote_prompt: bool = False, force: bool = False
) -> Exported:
    """Write a run's language model, with its tokenizer and a model card, as a folder that Transformers loads.

    Args:
        run: RUN for its last checkpoint, RUN@best or RUN@120. Of several trained roles, name one: RUN@best(role=NAME).
        out: A new or empty folder.
        merge: Add the adapter to the base model's weights, and write the whole model.
        quote_prompt: Show a prompt from training in the model card, in place of one with placeholders.
        force: Replace an earlier export in `out`. Files of your own there are left alone.
    """
    with pinning({}):  # a run that is still training may save again meanwhile
        origin, folder = _find(str(run)), ExportFolder(out)
    weights = Path(origin.policy["model"])
    with extras_explained(), folder.claimed(force=force), folder.staged() as stage:
        from sparring.policies.lm.standalone import write_standalone

        folder.refuse_to_replace([weights, *stands_on(weights).values()])
        with atomic(stage.path) as scratch:
            model = write_standalone(origin.policy, scratch, merge=merge)
            write_card(scratch, origin, model, quote_prompt=quote_prompt)
        stage.seal(weights, folder.path)
        folder.commit(stage)
    (folder.path / LOCK).unlink(missing_ok=True)  # the folder is to be uploaded as it is
    return Exported(folder.path, origin.checkpoint.update, model.has_adapter, *origin.base)


def _find(run: str) -> Origin:
    name, settings = split_run(run)
    if settings.keys() - {"role"}:
        raise SparringError(f"A model is exported as it was trained, so {name} takes no setting but `role`.")
    checkpoint = find_checkpoint(name)
    if not checkpoint:
        raise SparringError(f"There is no run folder {name}. Give RUN, RUN@best or RUN@120.")
    policy = expand(Path(run))
    _check_language_model(policy, name)
    return Origin(checkpoint, str(settings.get("role") or _trained_role(checkpoint)), policy)


def _check_language_model(policy: dict[str, Any], name: str) -> None:
    if policy["kind"] == "roles":
        roles = sorted(set(policy["agents"].values()))
        raise SparringError(f"{name} trained the roles {listed(roles)}. Name one: '{name}(role={roles[0]})'.")
    if policy["kind"] != "hf":
        what = "a scorer that steers a frozen policy" if "scorer" in policy else f"a {policy['kind']}"
        raise SparringError(
            f"{name} trained {what}, and only a language model that plays can be exported. "
            "To use it, name the run wherever a policy is asked for."
        )


def _trained_role(checkpoint: Checkpoint) -> str:
    if "config" not in checkpoint.manifest:
        raise SparringError(f"{checkpoint.path} is a part of a checkpoint. Write RUN(role={checkpoint.path.name}).")
    roles = checkpoint.manifest["config"].get("roles", {})
    return next((name for name, role in roles.items() if role["train"]), MAIN)
