"""Prints the catalogue's part of methods.md: python docs/methods.py"""

import inspect
import json

import sparring
from sparring import catalogue


def section(title, kind):
    lines = [f"## {title}"]
    for entry in next(iter(sparring.list(kind).values())):
        settings = ", ".join(f"{key}={json.dumps(value)}" for key, value in entry["parameters"].items())
        text = inspect.getdoc(catalogue.parse(kind, entry["name"])[0]).partition("\nAttributes:")[0].strip()
        lines += [f"### `{entry['name']}`", text, f"Defaults: `{settings}`"]
    return "\n\n".join(lines)


print(section("Estimators", "estimator"), section("Losses", "loss"), sep="\n\n")
