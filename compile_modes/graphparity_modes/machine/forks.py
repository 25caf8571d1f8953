"""Forks of a worker that has already computed on the CPU."""

import ctypes
import multiprocessing
from collections.abc import Callable
from typing import TypeVar, cast

Question = TypeVar("Question")
Answer = TypeVar("Answer")

_HARD_PAUSE = 2  # omp_pause_hard


def stop_openmp_threads() -> bool:
    """Stop OpenMP's threads, which a fork would wait for without end. They restart when needed."""
    pause = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)
    return pause is not None and pause(_HARD_PAUSE) == 0


def in_fork(function: Callable[[Question], Answer]) -> Callable[[Question], Answer]:
    """`function`, run in a copy of this process as it is now. The copy ends with the worker."""
    ours, theirs = multiprocessing.Pipe()

    def answer() -> None:
        while True:
            theirs.send(function(theirs.recv()))

    def ask(question: Question) -> Answer:
        ours.send(question)
        return cast(Answer, ours.recv())

    with theirs:
        multiprocessing.get_context("fork").Process(target=answer, daemon=True).start()
    return ask
