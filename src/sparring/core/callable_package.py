"""Lets one name be both a package and a command.

Importing the package `sparring.play` binds that name in `sparring`, over the function `sparring.play`.
A callable package keeps both uses working, whatever was imported first.
"""

import sys
from collections.abc import Callable
from inspect import signature
from types import ModuleType
from typing import Any


class _CallablePackage(ModuleType):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)


def call_through(package: str, function: Callable[..., Any]) -> None:
    """Make calling `package` call `function`."""
    module = sys.modules[package]
    module.__class__ = _CallablePackage
    vars(module).update(__wrapped__=function, __signature__=signature(function), __doc__=function.__doc__)
