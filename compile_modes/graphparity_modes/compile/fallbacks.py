"""Detects torch.compile's silent fallbacks to eager, and records each as a doubt that blocks a pass."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch

from graphparity_modes.inprocess.site import Site
from graphparity_modes.machine import private

_for_good = ExitStack()


def doubting_suppressed_errors(site: Site) -> AbstractContextManager[None]:
    def gave_up(message: str) -> None:
        frame = message.removeprefix("WON'T CONVERT ").split()[0]
        site.doubt(f"Dynamo suppressed an error in {frame}(), which fell back to eager")

    return private.on_suppressed_error(gave_up)


def doubt_recompile_limit(site: Site) -> None:
    if private.hit_recompile_limit():
        site.doubt("Dynamo hit its recompile limit and fell back to eager; raise recompile_limit")


def doubt_switches(site: Site) -> None:
    for switch in ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"):
        if os.environ.get(switch) == "1":
            site.doubt(f"{switch}=1 turns torch.compile off; unset it")


@contextmanager
def watching_own_compiles(site: Site) -> Iterator[None]:
    """Detect fallbacks in a user's own torch.compile calls. They compile lazily, so detection stays on."""
    compile_function = torch.compile

    def watched(*args: Any, **kwargs: Any) -> Any:
        doubt_switches(site)
        return compile_function(*args, **kwargs)

    private.raise_recompile_limit()
    _for_good.enter_context(doubting_suppressed_errors(site))
    site.log.closers.append(partial(doubt_recompile_limit, site))
    with mock.patch.object(torch, "compile", watched):
        yield
