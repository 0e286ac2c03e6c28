"""Writes methods.md from the catalogue: python docs/methods.py > docs/methods.md"""

import inspect

import sparring
from sparring import catalogue
from sparring.built_in import PRESETS
from sparring.specs import written_settings

INTRODUCTION = """# Methods

Set an estimator as `learner.estimator` and a loss as `learner.loss`, or give an estimator to `credit`, `audit` or a
[bridge](bridges.md), with any settings: `"grpo(scale=none)"`. [Which estimator?](estimators.md) compares them. A
learner is a recipe's `learner.kind`, and those for networks [share some settings](networks.md#what-the-learners-share).
A rating is the `--method` of [`rate`](rating.md), and a schedule is an [arena's](arena.md).

R is an agent's return in an episode, G_t its return from its t-th decision on, A the advantage, and z GRPO's. A mean
or std over a group takes one seat's rows, and no formula pools different policies. Where there is a `singleton`
setting, a group of one gets 0, or with `raw` is taken to have mean 0 and std 1, as in verl. *Claims* are
[invariances](audit.md#invariances), at the default settings. This page is made from the catalogue."""


def entry_text(kind, entry):
    name = entry["name"]
    built = catalogue.parse(kind, name)[0] if kind in ("learner", "scorer") else catalogue.build(kind, name)
    if name in PRESETS.get(kind, {}):
        text = f"{entry['summary']}\n\nIt is `{PRESETS[kind][name][0]}`."
    else:
        text, _, attributes = inspect.getdoc(built).partition("\nAttributes:\n")
        for line in attributes.replace("\n        ", " ").splitlines():
            keys, _, meaning = line.strip().partition(": ")
            text += "" if keys in getattr(built, "internal", ()) else f"\n- `{keys}`: {meaning}"
    facts = {
        "Defaults": written_settings(entry["parameters"]),
        "Needs": getattr(built, "needs", ()),
        "Claims": getattr(built, "invariances", ()),
    }
    listed = " ".join(f"{title}: `{', '.join(items)}`." for title, items in facts.items() if items)
    return f"### `{name}`\n\n{text.strip()}\n\n{listed}".strip()


print(INTRODUCTION)
for kind in ("estimator", "loss", "learner", "scorer", "rating", "schedule"):
    print(f"\n## {next(iter(sparring.list(kind))).capitalize()}")
    for entry in next(iter(sparring.list(kind).values())):
        print(f"\n{entry_text(kind, entry)}")
