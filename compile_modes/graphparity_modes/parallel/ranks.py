"""Rank 0 is the worker. It starts the other ranks, and asks them whatever it is asked itself.

They stay in the worker's process group, so whatever ends the worker ends them too.
"""

import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from graphparity.base.files import scratch_folder
from graphparity.environment import redacted
from graphparity.errors import CouldNotRun, UsageError, first_line
from graphparity.runner import RunSpec
from graphparity.workers import serve
from graphparity.workers.worker import how_it_ended
from graphparity_modes.machine import group

# Ranks give up on each other before the parent gives up on the worker, so that they can say which one hung.
_SHARE_OF_TIMEOUT = 0.8
_LAST_WORDS_SECONDS = 3.0


class Ranks:
    def __init__(self, runner: Callable[[RunSpec], Any], spec: RunSpec, size: int) -> None:
        """Start the other ranks. Call it before computing anything: a fork does not inherit threads."""
        self._patience = _SHARE_OF_TIMEOUT * spec.case.timeout
        self._tidying = ExitStack()
        folder = self._tidying.enter_context(scratch_folder())
        self._pipes: dict[int, Connection] = {}
        self._processes: dict[int, Any] = {}
        meeting = (str(folder / "store"), size, spec.case.device, self._patience)
        context: Any = multiprocessing.get_context(start_method(spec.case.device))
        for rank in range(1, size):
            self._pipes[rank], theirs = context.Pipe()
            with theirs:
                self._processes[rank] = context.Process(
                    target=_follow, args=(theirs, rank, meeting, runner, spec), daemon=False
                )
                self._processes[rank].start()
        self._stopped, self._reading = threading.Event(), threading.Lock()
        threading.Thread(target=self._watch, daemon=True).start()
        with self.together():
            pass  # each has started, so none will be waited for in vain
        group.join(meeting[0], 0, *meeting[1:])

    def ask(self, method: str, arguments: tuple[Any, ...]) -> None:
        for pipe in self._pipes.values():
            with suppress(OSError):  # a dead rank is named when its answer is missed
                pipe.send((method, arguments))

    @contextmanager
    def together(self) -> Iterator[None]:
        """Wrap rank 0's part of a step that all ranks take, then wait for the others and raise any error."""
        try:
            yield
            for rank in self._pipes:
                self._hear(rank, self._patience)
        except BaseException as error:
            try:
                if not isinstance(error, UsageError | CouldNotRun):
                    with self._reading:
                        self._blame(error)
            finally:
                self.stop()
            raise

    def stop(self) -> None:
        self._stopped.set()
        for process in self._processes.values():
            process.kill()
            process.join()
        self._tidying.close()

    def _watch(self) -> None:
        """Report a lost rank that rank 0 does not notice: NCCL would wait for it until the timeout."""
        wait([process.sentinel for process in self._processes.values()])
        if self._stopped.wait(_LAST_WORDS_SECONDS):
            return
        with self._reading, suppress(OSError):
            try:
                while not self._stopped.is_set():  # its failure may stand behind an earlier answer
                    self._blame(RuntimeError("lost by peer"))
            except (UsageError, CouldNotRun) as failure:
                if not self._stopped.is_set():
                    self.stop()
                    serve.give_up(failure)

    def _hear(self, rank: int, seconds: float) -> None:
        if not self._pipes[rank].poll(seconds):
            raise self._hung(f"rank {rank}")
        try:
            failure = self._pipes[rank].recv()
        except (EOFError, OSError):
            self._processes[rank].join(_LAST_WORDS_SECONDS)
            failure = CouldNotRun(f"rank {rank} {how_it_ended(self._processes[rank].exitcode or 0)}")
        if failure is not None:
            raise failure

    def _blame(self, error: BaseException) -> None:
        """Raise the other rank's failure or hang, if any, that made a collective fail on rank 0."""
        ready = wait(list(self._pipes.values()), _LAST_WORDS_SECONDS)
        failures = []
        for rank in (rank for rank, pipe in self._pipes.items() if pipe in ready):
            try:
                self._hear(rank, 0)
            except (UsageError, CouldNotRun) as failure:
                failures.append(failure)
        if causes := [failure for failure in failures if not _lost_a_peer(failure)]:
            raise causes[0] from None
        if any(map(_timed_out, (error, *failures))):
            silent = [f"rank {rank}" for rank, pipe in self._pipes.items() if pipe not in ready]
            raise self._hung(" or ".join(silent) or "a rank") from None
        if failures and _lost_a_peer(error):  # a first cause may name NCCL too
            raise failures[0] from None

    def _hung(self, who: str) -> CouldNotRun:
        return CouldNotRun(
            f"{who} hung: the other ranks waited {self._patience:g} s for it; "
            "if it is only slow, raise the timeout"
        )


class Mirrored:
    """Stands in for rank 0's runner: each method that it is asked runs on every rank."""

    def __init__(self, runner: Any, ranks: Ranks) -> None:
        self._runner, self._ranks = runner, ranks

    def __getattr__(self, name: str) -> Any:
        if not callable(member := getattr(self._runner, name)):
            return member

        def on_every_rank(*arguments: Any) -> Any:
            with self._ranks.together():
                self._ranks.ask(name, arguments)
                return member(*arguments)

        return on_every_rank


def start_method(device: str) -> str:
    """Fork on a CPU, to save importing torch again. Else spawn: device drivers do not survive a fork."""
    return "fork" if torch.device(device).type == "cpu" and sys.platform == "linux" else "spawn"


def _follow(
    pipe: Connection, rank: int, meeting: tuple[str, int, str, float], runner: Any, spec: RunSpec
) -> None:
    serve.detach()
    try:
        pipe.send(None)
        group.join(meeting[0], rank, *meeting[1:])
        with runner(spec) as opened:
            while True:
                pipe.send(None)
                method, arguments = pipe.recv()
                getattr(opened, method)(*arguments)
    except (UsageError, CouldNotRun) as error:
        pipe.send(error)
    except BaseException as error:
        pipe.send(
            CouldNotRun(f"rank {rank} raised {first_line(error)}", redacted(traceback.format_exc(limit=-6)))
        )
    finally:
        os._exit(1)  # which also breaks the collective that the others are waiting in


def _lost_a_peer(error: BaseException) -> bool:
    return any(sign in str(error).lower() for sign in ("gloo/transport", "by peer", "nccl")) or _timed_out(
        error
    )


def _timed_out(error: BaseException) -> bool:
    return any(sign in str(error).lower() for sign in ("timed out waiting", "collective operation timeout"))
