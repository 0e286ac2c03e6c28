"""Writes the stored catalogue and the manual's reference pages from the code: python docs/reference.py"""

import dataclasses
import inspect
import re
import textwrap
from importlib import import_module
from pathlib import Path
from typing import Literal, Protocol, get_args, get_origin

import typer.main
from markdown.extensions.toc import slugify

import sparring
from sparring.cli.app import app
from sparring.core import limits, registry
from sparring.core.built_in import CLASSES, PRESETS
from sparring.core.problems import PROBLEMS, START
from sparring.core.specs import written, written_settings
from sparring.games import load_game
from sparring.games.base import GameInfo, StateInfo, players_of
from sparring.games.hooks import METHOD
from sparring.learn import NetworkLearner, OffPolicyLearner, Schedule
from sparring.learn.config import Config
from sparring.policies.base import PolicyInfo
from sparring.steer.scorer import ScorerInfo
from sparring.tables import schema

METHOD_KINDS = ("estimator", "loss", "learner", "transform", "scorer", "rating", "schedule")
PACKAGES = ("", "arena", "bridges", "credit", "exact", "games", "learn", "learn.losses", "play", "rate")
PACKAGES += ("policies", "policies.lm.samplers", "report", "results", "steer", "tables")
TABLE = "read write joined __getitem__ rows take with_columns ids"
ALIASES = {  # of types, which have no docstring
    "sparring.learn.Fraction": "The type of a setting that lies between 0 and 1.",
    "sparring.learn.Metrics": "The type of what `learn` returns: a dict of numbers, or of tensors that hold one.",
}
# All methods of a protocol are public, and of any other class only these.
MEMBERS = {
    "ArrayGame": "uniforms initial advance features legal global_features describe",
    "Categorical": "log_prob entropy",
    "ChoosingNetwork": "velocity generate clone",
    "EntityNetwork": "check",
    "FQL": "flow_errors",
    "FlowLearner": "noise value_loss q_loss",
    "GameWrapper": "wrap",
    "IQL": "imitation_loss",
    "Learner": "build learn read_data exploring credit attach current adam minimize build_model state_dict",
    "Loss": "__call__",
    "Network": "outputs build layers distribution head inputs head_in act_on exploring seats",
    "NetworkLearner": "trajectories build_value_network build_q_network",
    "OffPolicyLearner": "step warming_up",
    "Played": "returns",
    "Positions": "ratio",
    "QMIX": "build_mixer agent_values targets losses",
    "QTable": "q assign greedy exploring",
    "ReplayBuffer": "add sample",
    "Result": "to_pandas plot",
    "Results": f"{TABLE} mean_return standard_error outcomes invalid_rate metrics usage",
    "RewardTransform": "rewards current",
    "SAC": "new_critic fit_critics regress fit_actor aggregate expected",
    "Steps": f"{TABLE} trajectories flag in_failed_episode",
    "TargetNetwork": "soft_update",
    "Term": "__call__",
    "TrainableModel": "forward_backward optim_step",
    "Trained": "metrics",
    "Trajectories": "transitions joint_steps",
    "Transitions": "inputs next_inputs states team_target",
}
METHODS = """# Methods

The methods are grouped by the problem that they answer, as in `sparring list`.
[Which method?](../how-to/which-method.md) has a command for each of those to try first. The last sections list all
names by kind.

{problems}

Set an estimator as `learner.estimator` and a loss as `learner.loss`, or give an estimator to `credit`, `audit` or a
[bridge](../concepts/bridges.md), with any settings: `"grpo(scale=none)"`. [Which estimator?](../how-to/estimators.md)
compares them. A
learner is a recipe's `learner.kind`, and those for networks [share some keys](recipe-keys.md#learners-for-networks).
A rating is the `--method` of [`rate`](../how-to/rating.md), and a schedule is an [arena's](../how-to/arena.md).

R is an agent's return in an episode, G_t its return from its t-th decision on, A the advantage, and z GRPO's z-score.
A mean or std over a group takes one agent's rows, and no formula pools different policies. Where there is a `singleton`
setting, a group of one gets 0, or with `raw` is taken to have mean 0 and std 1, as in verl. *Claims* are
[invariances](../how-to/audit.md#invariances), at the default settings.

This page is made from the catalogue. Each method names its paper, if it has one, and says what it follows: the authors'
code, another library's, the paper, a summary of it, or our own reading. The [steered policies](catalogue.md#best-of-n)
do the same."""
PRESET = "{summary}\n\nIt is `{spec}`.\n\nPaper: {paper}\nFollows: {follows}"
CATALOGUE = """# Games, policies and recipes

This page is made from the catalogue, which `sparring list` prints.
[Games and policies](../how-to/games-and-policies.md) says how
to name one with other settings, and leads to each one's guide. A game's rules are quoted as its first player is shown
them, at the default settings and with seed 0."""
RECIPE_KEYS = """# Recipe keys

This page is made from the code. It has every key of a [recipe](../how-to/training.md), which `--set` names with dots,
as in
`--set evaluate.every=5`. A key without a default is unset. The settings of other games, policies and learners are in
the [catalogue](catalogue.md) and under [Methods](methods.md)."""
LEARNER_KEYS = "These are the keys of the default `kind`, [`policy-gradient`](methods.md#policy-gradient)."
POLICY_KEYS = 'These are the keys of a [language model](../how-to/language-models.md), whose `kind` is `"hf"`.'
NETWORK_KEYS = """Under `[learner]`, all [learners for networks](../how-to/networks.md) have these keys. Each has
[its own defaults](methods.md#learners), and those here are what [yours](../how-to/own-learner.md) inherits."""
OFF_POLICY_KEYS = "Those with a replay buffer or data also have these:"
HOOKS = """# Optional hooks

This page is made from the code. It lists the attributes and methods that a [game](game-interface.md), its states, a
[policy](../how-to/own-policy.md) or a [scorer](../how-to/own-scorer.md) may have beyond those that it must. One that is
`None` counts as
missing. One of the wrong type is *refused* when its object is loaded, *refused on use* by the commands that need it, or
*ignored*."""
IF_WRONG = {"refuse": "refused", "refuse on use": "refused on use", "ignore": "ignored"}
LIMITS = """# Limits

This page is made from the code. An input that passes a limit is refused with exit status 2 and a message that names the
limit and how to raise it. The two limits on turns are treated otherwise: the episode is truncated and counted as that,
or `check` reports it.

{refusing}

## Raising a limit

`--limit` comes before the command, and may be repeated:

```sh
sparring --limit record_mb=500 --limit nesting=60 play kuhn random
```

It sets an environment variable, here `SPARRING_LIMIT_RECORD_MB` and `SPARRING_LIMIT_NESTING`. Set these yourself in
Python, and on other machines that read your files. The other flags are arguments of the command's function.

## Limits that refuse nothing

Past the first two, a game is played and not enumerated. Past the last, records are kept among the best agents.

{sampling}

## What the limits leave open

- The size of a file has no limit, and it is read whole into memory. A giant record is found before that.
- A game that has an `estimate_size()`, as OpenSpiel's do, is refused before it is enumerated. Any other is enumerated
  up to the limit, so give a large game of your own that method.
- A setting's own range, such as a game's most `players`, is with that setting, and cannot be raised.
- All episodes in progress keep their rows in memory. For long ones, lower `--at-once`.
- Text that only looks like nested lists, such as a model's reply, stays text.
- Time and money have their own settings: [`--timeout`](../how-to/own-game.md#outages-and-time-limits), and
  [`--max-cost`](../how-to/api-cost.md)."""
COMMANDS = """# Commands

This page is made from the command line's own help. Each command but `recipe` is also a [function](api.md) of the same
name. Results go to stdout and progress to stderr. Bad input exits with status 2 and one message."""
COLUMNS = """# The columns of the step table

This page is made from the schema. A step table has one row per decision, and only `episode` and `reward` are required.
An `id` is text or a whole number, and `numbers` is a list of them. Columns of your own are kept. Any
model's prompt can be made from `view`. A network's `logprob` and `entropy` leave out the random actions that it adds.
`[data]` leaves out an episode whose `loss_weight` is 0 on every row, and refuses other weights.
[Stored formats](formats.md#steps) says how each kind of file holds them."""
API = """# Python API

This page is made from the code. These names are public, and later releases keep them working. Any other is private,
even without an underscore. `sparring.eval` and `sparring.list` are left out of `__all__`, so that a star import hides
no builtin."""


def split_docstring(thing):
    """A docstring's opening text, and its sections of attributes or arguments."""
    docstring = (inspect.getdoc(thing) or "").replace("It may also have:\n", "It may also have:\nArgs:\n")
    text, *sections = re.split(r"\n+(?:Attributes|Args):\n", docstring)
    return text, sections


def split_section(section):
    """The meanings that a section lists by name, and any text that follows them."""
    items, _, rest = section.partition("\n\n")
    lines = items.replace("\n        ", " ").splitlines()
    return dict(line.strip().partition(": ")[::2] for line in lines), rest


def prose(thing):
    """A docstring as Markdown: its sections become lists, and its papers links."""
    text, sections = split_docstring(thing)
    for meanings, rest in map(split_section, sections):
        hidden = getattr(thing, "internal", ())
        text += "\n\n" + "\n".join(f"- `{key}`: {meaning}" for key, meaning in meanings.items() if key not in hidden)
        text += f"\n\n{rest}" if rest else ""
    return linked(text)


def linked(text):
    return re.sub(r"arXiv:(\d+\.\d+)", r"[\g<0>](https://arxiv.org/abs/\1)", text)


def entry_text(kind, entry, heading=None):
    name, built_here = entry["name"], kind in ("estimator", "loss")  # their needs and claims depend on settings
    built = registry.build(kind, name) if built_here else registry.parse(kind, name)[0]
    preset = PRESETS.get(kind, {}).get(name)
    text = linked(PRESET.format(**preset._asdict())) if preset else prose(built)
    facts = {"Defaults": written_settings(entry["parameters"])}
    if built_here:
        facts |= {"Needs": getattr(built, "needs", ()), "Claims": getattr(built, "invariances", ())}
    listed = " ".join(f"{title}: `{', '.join(items)}`." for title, items in facts.items() if items)
    needs_settings = "required" in entry["parameters"].values()
    rules = rules_of(name) if kind == "game" and not needs_settings else ""
    return "\n\n".join(filter(None, [f"### {heading or f'`{name}`'}", text, listed, rules]))


def rules_of(name):
    game = load_game(name)
    rules = game.start(0).view(players_of(game)[0]).rules
    lines = [textwrap.fill(line, 100, break_on_hyphens=False) for line in rules.splitlines()]
    return "\n".join(["```text", *lines, "```"])


def kinds(*names):
    for kind in names:
        [(plural, entries)] = sparring.list(kind).items()
        yield f"## {plural.capitalize()}"
        yield from (entry_text(kind, entry) for entry in entries)


def methods():
    """A section for each problem. A method that is in several has its text in the first of those after `start`."""
    catalogue = sparring.list()
    groups, headings = registry.by_problem(catalogue), {}
    for kind in METHOD_KINDS:  # a loss may have an estimator's name
        for name in registry.public_names(kind):
            headings[kind, name] = f"`{name}` ({kind})" if f"`{name}`" in headings.values() else f"`{name}`"

    def link(kind, name, **_):
        page = {"recipe": "catalogue.md#recipes", "policy": f"catalogue.md#{name}"}
        return f"[`{name}`]({page.get(kind) or anchor(headings[kind, name])})"

    def first(entries):
        return ", ".join(link(**entry) for entry in entries if entry["first"])

    rows = [[f"[{PROBLEMS[key].title}]({anchor(PROBLEMS[key].title)})", first(own)] for key, own in groups.items()]
    yield METHODS.format(problems=table(["problem", "try first"], rows))
    for key, own in groups.items():
        yield f"## {PROBLEMS[key].title}"
        yield table(["name", "kind", "what it is"], [[link(**x), x["kind"], linked(x["summary"])] for x in own])
        for entry in own:
            [home, *_] = sorted(entry["problems"], key=lambda problem: problem == START)
            if home == key and entry["kind"] in METHOD_KINDS:
                yield entry_text(entry["kind"], entry, headings[entry["kind"], entry["name"]])
    for kind in METHOD_KINDS:
        [plural] = sparring.list(kind)
        yield from (f"## {plural.capitalize()}", ", ".join(link(kind, x) for x in sorted(registry.public_names(kind))))


def anchor(heading):
    return "#" + slugify(heading, "-")


def table(titles, rows):
    lines = [titles, ["---"] * len(titles), *([cell.replace("|", "\\|") for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def recipes():
    yield "## Recipes"
    yield table(["recipe", "trains"], [[f"`{r['name']}`", r["summary"]] for r in sparring.list("recipes")["recipes"]])


def columns():
    rows = [[f"`{c.name}`", c.type, c.meaning, c.provider.value] for c in schema.COLUMNS.values()]
    return table(["column", "type", "meaning", "comes from"], rows)


def meanings_of(cls):
    """What the docstrings of a class and its bases say of each setting. One line may describe several."""
    found = {}
    for base in reversed(cls.__mro__):
        _, sections = split_docstring(base)
        for meanings, _ in map(split_section, sections):
            found |= {key: meaning for keys, meaning in meanings.items() for key in keys.split(", ")}
    return found


def nested_in(field):
    """The class of a setting that is a table with keys of its own, or None."""
    kinds = (field.annotation, *get_args(field.annotation))
    return next((kind for kind in kinds if hasattr(kind, "__pydantic_fields__") and kind is not Schedule), None)


def default_of(field):
    if field.is_required():
        return "required"
    default = field.get_default(call_default_factory=True)
    return "" if default in (None, (), [], {}) or nested_in(field) else f"`{written(default)}`"


def choices_of(field):
    if get_origin(field.annotation) is not Literal:
        return ""
    return f" One of {', '.join(f'`{choice}`' for choice in get_args(field.annotation))}."


def table_name(prefix, key, field):
    return f"{prefix}{key}.NAME" if get_origin(field.annotation) is dict else f"{prefix}{key}"


def key_table(cls, prefix="", without=()):
    """A row for each setting of a class. One that is a table links to its own section."""
    meanings, rows = meanings_of(cls), []
    for key in sorted(cls.__pydantic_fields__, key=lambda key: key not in cls.__annotations__):  # inherited ones last
        field, meaning = cls.__pydantic_fields__[key], linked(meanings.get(key, ""))
        if nested_in(field):
            name = table_name(prefix, key, field)
            meaning += f" See [`[{name}]`](#{name.replace('.', '').lower()})."
        elif meaning and not all(f"`{choice}`" in meaning for choice in get_args(field.annotation)):
            meaning += choices_of(field)
        if key not in without:
            rows.append([f"`{key}`", default_of(field), meaning.strip()])
    return table(["key", "default", "meaning"], rows)


def key_sections(cls, prefix=""):
    """The table of a class's settings, and then a section for each that is a table itself."""
    yield key_table(cls, prefix)
    for key, field in cls.__pydantic_fields__.items():
        inner, name = nested_in(field), table_name(prefix, key, field)
        if inner:
            summary, _ = split_docstring(inner)
            yield from (f"## `[{name}]`", linked(summary), *key_sections(inner, f"{name}."))


def recipe_keys():
    (learner, _), (model, _) = registry.parse("learner", "policy-gradient"), registry.parse("policy", "hf")
    schedule, _ = split_docstring(Schedule)
    yield from ("## Top level", *key_sections(Config))
    yield from ("## `[policy]`", POLICY_KEYS, *key_sections(model, "policy."))
    yield from ("## `[learner]`", LEARNER_KEYS, *key_sections(learner, "learner."))
    yield from ("## Learners for networks", NETWORK_KEYS, key_table(NetworkLearner), OFF_POLICY_KEYS)
    yield key_table(OffPolicyLearner, without=NetworkLearner.__pydantic_fields__)
    yield from ("## A schedule", schedule, key_table(Schedule))


def hook_rows(info):
    """A row for each hook, with the comment above it in the source. One without shares that of the hook before it."""
    declared = re.findall(r"((?:^    # .*\n)*)^    (\w+): (.+?)(?: \| None)? = ", inspect.getsource(info), re.MULTILINE)
    assert [name for _, name, _ in declared] == list(info.hooks())
    comment = ""
    for above, name, annotation in declared:
        hook = info.hooks()[name]
        comment = " ".join(line.removeprefix("    # ") for line in above.splitlines()) or comment
        wanted = f"`{annotation}`" if hook.type is METHOD else hook.type.wanted
        default = f"`{hook.default}`" if isinstance(hook.default, int) else ""
        yield [f"`{name}`", wanted, default, IF_WRONG[hook.if_wrong], comment]


def hooks():
    for title, info in {"Games": GameInfo, "States": StateInfo, "Policies": PolicyInfo, "Scorers": ScorerInfo}.items():
        yield from (f"## {title}", table(["hook", "type", "default", "if of another", "meaning"], hook_rows(info)))


def limit_table(*rows):
    cells = [[what, f"{default:,}", raised_by, met_by] for what, default, raised_by, met_by in rows]
    return table(["what", "default", "raised by", "met by"], cells)


def limits_page():
    """tests/test_limits.py sets each row against what the commands do."""

    def by_flag(what, limit, met_by):
        most = f"; at most {limit.ceiling}" if limit.ceiling else ""
        return what + most, limit.default, f"`--limit {limit.name}=N`", met_by

    def by_setting(what, kind, name, key, met_by):
        cls, _ = registry.parse(kind, name)
        return what, cls.__pydantic_fields__[key].default, f"`{name}({key}=N)`", met_by

    def default(command, name):
        return inspect.signature(command).parameters[name].default

    recipe, states = Config(game="kuhn"), default(sparring.exploit, "max_states")
    refusing = limit_table(
        by_flag("megabytes in one record: a line, or a row of a table", limits.RECORD_MB, "whatever reads a file"),
        by_flag("levels of lists and objects within each other", limits.NESTING, "the same, and `--set`"),
        by_flag("megabytes in the body of a request", limits.REQUEST_MB, "`serve` and your own agent, as a 413"),
        ("turns in an episode", recipe.max_turns, "`--max-turns`; in a recipe `max_turns`", "whatever plays"),
        (
            "turns after which a game is reported as endless",
            default(sparring.check, "max_turns"),
            "`check --max-turns`",
            "`check`",
        ),
        (
            "states of a game that is enumerated",
            states,
            "`--max-states`; `exact-q(max_states=N)`",
            "`exploit`, `audit`, that scorer",
        ),
        ("steps in an episode of such a game", states // 100, "`--max-states`, to 100 times the steps", "the same"),
        by_setting("histories of a game that CFR solves", "policy", "cfr", "max_histories", "that policy"),
        by_flag("states times joint actions of an array game that is solved", limits.PAYOFFS, "`equilibrium-fit`"),
        by_setting("deals in a negotiation's table", "game", "negotiation", "max_deals", "that game"),
        by_flag("listed actions of a Gymnasium or PettingZoo environment", limits.MOVES, "those games"),
        by_flag("numbers in one of their observations", limits.FEATURES, "those games"),
        ("agents in a ranking", default(sparring.rate, "max_agents"), "`--max-agents`", "`rate`"),
        (
            "matches that are made from scores or votes, or taken one by one from counts",
            default(sparring.rate, "max_matches"),
            "`--max-matches`",
            "`rate`",
        ),
        by_flag("votes, with their counts", limits.VOTES, "`rate`"),
        by_setting(
            "agents that an exact Kemeny ranking must order at once",
            "rating",
            "kemeny",
            "max_ordered",
            "`rate`, `arena`",
        ),
        ("throws against a bot of `rrps`", 10_000, "nothing", "those bots"),
    )
    sampling = limit_table(
        (
            "states of a game that training judges exactly",
            recipe.evaluate.max_states,
            "`evaluate.max_states`",
            "`train`, `compare`",
        ),
        (
            "states of a game that is probed exactly",
            default(sparring.probe, "max_states"),
            "`probe --max-states`",
            "`probe`",
        ),
        ("pairs whose records are kept", default(sparring.rate, "max_pairs"), "`--max-pairs`", "`rate`"),
    )
    return LIMITS.format(refusing=refusing, sampling=sampling)


def command_line():
    """Each command by name, after the program itself, whose flags come before a command."""
    program = typer.main.get_command(app)
    return {"sparring": program, **program.commands}


def commands():
    for name, command in command_line().items():
        rows = []
        for given in command.params:
            label = ", ".join(given.opts) if given.param_type_name == "option" else given.name.upper()
            has_default = isinstance(given.default, str | int | float) and given.default is not False
            rows.append([f"`{label}`", f"`{given.default}`" if has_default else "", given.help or ""])
        yield from (f"## `{name}`", command.help, table(["argument", "default", "meaning"], rows))


def packages():
    return [import_module(f"sparring.{name}".rstrip(".")) for name in PACKAGES]


def public_names():
    """Each public thing once, under its shortest name."""
    found = {}
    for package in packages():
        for name in sorted({*getattr(package, "__all__", ()), *(("eval", "list") if package is sparring else ())}):
            thing = getattr(package, name)
            found.setdefault(thing.__wrapped__ if inspect.ismodule(thing) else thing, f"{package.__name__}.{name}")
    return {name: thing for thing, name in found.items()}


def call(function):
    """The arguments, without the types, which an editor shows better."""
    bare = [
        p.replace(annotation=p.empty, default=... if callable(p.default) and p.default is not p.empty else p.default)
        for p in inspect.signature(function).parameters.values()
        if p.name not in ("self", "cls")
    ]
    return str(inspect.Signature(bare)).replace("Ellipsis", "...")


def members(cls):
    """Each public method as its function, and each public property as it is."""
    own = [name for name, member in vars(cls).items() if callable(getattr(member, "fget", member)) and member.__doc__]
    own = [name for name in own if name == "__call__" or name[0] != "_"]
    names = own if Protocol in cls.__bases__ else MEMBERS.get(cls.__name__, "").split()
    return {name: getattr(cls, name) for name in names}


def fields(cls):
    found = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else getattr(cls, "_fields", ())
    return [name for name in found if name[0] != "_" and name not in getattr(cls, "internal", ())]


def member_table(cls):
    rows = [
        [f"`{key}{call(member) if callable(member) else ''}`", " ".join(member.__doc__.split("\n\n")[0].split())]
        for key, member in members(cls).items()
    ]
    yield table(["member", "meaning"], rows) if rows else ""


def api():
    learners = {registry.parse("learner", name)[0]: name for name in CLASSES["learner"]}
    for name, thing in public_names().items():
        yield f"## `{name}`"
        if name in ALIASES:
            yield ALIASES[name]
            continue
        if thing in learners:
            yield f"The learner [`{learners[thing]}`](methods.md#{learners[thing]}), to build on."
            yield from member_table(thing)
            continue
        if inspect.isfunction(thing):
            yield from (f"`{name.rpartition('.')[2]}{call(thing)}`", prose(thing))
            continue
        yield from (prose(thing), f"Fields: `{', '.join(fields(thing))}`." if fields(thing) else "")
        yield from member_table(thing)


def pages():
    parts = {
        "methods.md": [*methods()],
        "catalogue.md": [CATALOGUE, *kinds("game", "policy"), *recipes()],
        "commands.md": [COMMANDS, *commands()],
        "columns.md": [COLUMNS, columns()],
        "recipe-keys.md": [RECIPE_KEYS, *recipe_keys()],
        "hooks.md": [HOOKS, *hooks()],
        "limits.md": [limits_page()],
        "api.md": [API, *api()],
    }
    return {name: "\n\n".join(filter(None, blocks)) + "\n" for name, blocks in parts.items()}


if __name__ == "__main__":
    registry.CATALOGUE.write_text(registry.catalogue_text(), "utf-8")  # first, as the pages are made from it
    for name, text in pages().items():
        (Path(__file__).with_name("reference") / name).write_text(text, "utf-8")
