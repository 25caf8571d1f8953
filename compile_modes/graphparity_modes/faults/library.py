"""The table of changes. A file in this package adds to it with `@fault` or `@harmless`."""

import pkgutil
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

from graphparity.audit.outcome import Change
from graphparity_modes import faults
from graphparity_modes.faults.injection import Injection
from graphparity_modes.parts.inject import Inject
from graphparity_modes.site import Site

Injector = Callable[[Injection], None]

_INJECTORS: dict[Change, Injector] = {}


def fault(family: str, **traits: Any) -> Callable[[Injector], Injector]:
    """The function gives the name, and its docstring the summary. `traits` are fields of `Change`."""

    def register(injector: Injector) -> Injector:
        name, summary = injector.__name__.replace("_", "-"), (injector.__doc__ or "").partition("\n")[0]
        _INJECTORS[Change(name, family, summary, **traits)] = injector
        return injector

    return register


def harmless(family: str) -> Callable[[Injector], Injector]:
    return fault(family, harmless=True)


@cache
def catalogue() -> dict[str, Change]:
    for module in pkgutil.iter_modules(faults.__path__):
        import_module(f"{faults.__name__}.{module.name}")
    return {change.name: change for change in sorted(_INJECTORS, key=lambda c: (c.harmless, c.family))}


def inject(part: Inject, model: Any, site: Site) -> None:
    change = catalogue()[part.change]
    size = max(change.sizes, default=0.0) if part.size is None else part.size
    _INJECTORS[change](Injection(part, model, site, size))
