"""Writes the stored catalogue and the manual's reference pages from the code: python docs/reference.py"""

import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path
from typing import Protocol

import typer.main

import sparring
from sparring.cli.app import app
from sparring.core import registry
from sparring.core.built_in import PRESETS
from sparring.core.specs import written_settings
from sparring.tables import schema

METHOD_KINDS = ("estimator", "loss", "learner", "scorer", "rating", "schedule")
PACKAGES = ("", "arena", "bridges", "credit", "exact", "games", "learn", "learn.losses", "play", "rate")
PACKAGES += ("policies", "policies.lm.samplers", "report", "steer", "tables")
TABLE = "read write joined __getitem__ rows take with_columns ids"
# All methods of a protocol are public, and of any other class only these.
MEMBERS = {
    "ArrayGame": "uniforms initial advance features legal global_features describe",
    "Loss": "__call__",
    "Played": "returns",
    "Positions": "ratio",
    "Results": f"{TABLE} mean_return standard_error outcomes invalid_rate metrics usage",
    "Steps": f"{TABLE} trajectories flag in_failed_episode",
    "Trained": "metrics",
}
METHODS = """# Methods

Set an estimator as `learner.estimator` and a loss as `learner.loss`, or give an estimator to `credit`, `audit` or a
[bridge](bridges.md), with any settings: `"grpo(scale=none)"`. [Which estimator?](estimators.md) compares them. A
learner is a recipe's `learner.kind`, and those for networks [share some settings](networks.md#what-the-learners-share).
A rating is the `--method` of [`rate`](rating.md), and a schedule is an [arena's](arena.md).

R is an agent's return in an episode, G_t its return from its t-th decision on, A the advantage, and z GRPO's z-score.
A mean or std over a group takes one agent's rows, and no formula pools different policies. Where there is a `singleton`
setting, a group of one gets 0, or with `raw` is taken to have mean 0 and std 1, as in verl. *Claims* are
[invariances](audit.md#invariances), at the default settings.

This page is made from the catalogue. Each method names its paper, if it has one, and says what it follows: the authors'
code, another library's, the paper, a summary of it, or our own reading. The [steered policies](catalogue.md#best-of-n)
do the same."""
PRESET = "{summary}\n\nIt is `{spec}`.\n\nPaper: {paper}\nFollows: {follows}"
CATALOGUE = """# Games, policies and recipes

This page is made from the catalogue, which `sparring list` prints. [Games and policies](games-and-policies.md) says how
to name one with other settings, and leads to each one's guide."""
COMMANDS = """# Commands

This page is made from the command line's own help. Each command is also a [function](api.md) of the same name.
Results go to stdout and progress to stderr. Bad input exits with status 2 and one message."""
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


def prose(thing):
    """A docstring as Markdown: its sections become lists, and its papers links."""
    written = (inspect.getdoc(thing) or "").replace("It may also have:\n", "It may also have:\nArgs:\n")
    text, *sections = re.split(r"\n+(?:Attributes|Args):\n", written)
    for section in sections:
        items, _, rest = section.partition("\n\n")
        lines = items.replace("\n        ", " ").splitlines()
        meanings = dict(line.strip().partition(": ")[::2] for line in lines)
        hidden = getattr(thing, "internal", ())
        text += "\n\n" + "\n".join(f"- `{key}`: {meaning}" for key, meaning in meanings.items() if key not in hidden)
        text += f"\n\n{rest}" if rest else ""
    return linked(text)


def linked(text):
    return re.sub(r"arXiv:(\d+\.\d+)", r"[\g<0>](https://arxiv.org/abs/\1)", text)


def entry_text(kind, entry):
    name, built_here = entry["name"], kind in ("estimator", "loss")  # their needs and claims depend on settings
    built = registry.build(kind, name) if built_here else registry.parse(kind, name)[0]
    preset = PRESETS.get(kind, {}).get(name)
    text = linked(PRESET.format(**preset._asdict())) if preset else prose(built)
    facts = {"Defaults": written_settings(entry["parameters"])}
    if built_here:
        facts |= {"Needs": getattr(built, "needs", ()), "Claims": getattr(built, "invariances", ())}
    listed = " ".join(f"{title}: `{', '.join(items)}`." for title, items in facts.items() if items)
    return f"### `{name}`\n\n{text}\n\n{listed}".strip()


def kinds(*names):
    for kind in names:
        [(plural, entries)] = sparring.list(kind).items()
        yield f"## {plural.capitalize()}"
        yield from (entry_text(kind, entry) for entry in entries)


def table(titles, rows):
    lines = [titles, ["---"] * len(titles), *([cell.replace("|", "\\|") for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def recipes():
    yield "## Recipes"
    yield table(["recipe", "trains"], [[f"`{r['name']}`", r["summary"]] for r in sparring.list("recipes")["recipes"]])


def columns():
    rows = [[f"`{c.name}`", c.type, c.meaning, c.provider.value] for c in schema.COLUMNS.values()]
    return table(["column", "type", "meaning", "comes from"], rows)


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


def api():
    for name, thing in public_names().items():
        yield f"## `{name}`"
        if inspect.isfunction(thing):
            yield from (f"`{name.rpartition('.')[2]}{call(thing)}`", prose(thing))
            continue
        yield from (prose(thing), f"Fields: `{', '.join(fields(thing))}`." if fields(thing) else "")
        rows = [
            [f"`{key}{call(member) if callable(member) else ''}`", " ".join(member.__doc__.split("\n\n")[0].split())]
            for key, member in members(thing).items()
        ]
        yield table(["member", "meaning"], rows) if rows else ""


def pages():
    parts = {
        "methods.md": [METHODS, *kinds(*METHOD_KINDS)],
        "catalogue.md": [CATALOGUE, *kinds("game", "policy"), *recipes()],
        "commands.md": [COMMANDS, *commands()],
        "columns.md": [COLUMNS, columns()],
        "api.md": [API, *api()],
    }
    return {name: "\n\n".join(filter(None, blocks)) + "\n" for name, blocks in parts.items()}


if __name__ == "__main__":
    registry.CATALOGUE.write_text(registry.catalogue_text(), "utf-8")  # first, as the pages are made from it
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text, "utf-8")
