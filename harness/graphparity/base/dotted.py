"""Imports the objects that `package.module:name` strings name."""

import inspect
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from importlib import import_module
from typing import Any

from graphparity.base.errors import Unavailable, UsageError, first_line

_REFERENCE = re.compile(r"[^\W\d]\w*(\.\w+)*:[^\W\d]\w*(\.\w+)*")


def is_reference(text: str) -> bool:
    return _REFERENCE.fullmatch(text) is not None


def resolve(reference: str) -> Any:
    """Import what `reference` names. A wrong name raises UsageError; a missing dependency, Unavailable."""
    if not is_reference(reference):
        raise UsageError(f"{reference!r} is not of the form package.module:name")
    module_name, _, attribute = reference.partition(":")
    try:
        module = import_module(module_name)
    except ModuleNotFoundError as error:
        if error.name and f"{module_name}.".startswith(f"{error.name}."):
            raise UsageError(
                f"cannot import {module_name!r}; put it in the current directory or on PYTHONPATH"
            ) from None
        raise Unavailable(f"{module_name} needs a package that is missing ({first_line(error)})") from None
    except SyntaxError as error:
        raise UsageError(f"cannot import {module_name!r}: {error}") from None
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        raise UsageError(f"module {module_name!r} has no {attribute!r}; check {reference!r}") from None


def resolve_function(reference: str, *parameters: str, keywords: Sequence[str] = ()) -> Any:
    """`resolve`, also checking that the result can be called with these arguments."""
    function = resolve(reference)
    try:
        inspect.signature(function).bind(*parameters, **dict.fromkeys(keywords))
    except ValueError:
        pass  # a built-in that does not tell
    except TypeError as error:
        wanted = ", ".join([*parameters, *(f"{keyword}=" for keyword in keywords)])
        raise UsageError(f"{reference} must be a function of ({wanted}): {error}") from None
    return function


@dataclass(frozen=True)
class Named:
    """A function or class that is imported only when it is called, which may be in a worker."""

    reference: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return resolve(self.reference)(*args, **kwargs)
