"""What a test gets as `parity`, and how its checks reach the test's report."""

import fcntl
import hashlib
import json
import os
import pickle
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import pytest

from graphparity.base import registry
from graphparity.base.schema import to_data
from graphparity.case import Case
from graphparity.checks.api import Model, make_case
from graphparity.checks.cases import run_case
from graphparity.engine import engine_of
from graphparity.errors import ParityError, UsageError
from graphparity.flow.memo import Memo
from graphparity.flow.own_code import may_keep_reference
from graphparity.golden.actions import check_golden, update_golden
from graphparity.golden.model import ModelTarget
from graphparity.golden.target import GoldenReport, GoldenState, GoldenTarget, file_name
from graphparity.mode import Mode, parse_mode
from graphparity.ops.api import OpCase, check_op
from graphparity.ops.golden import OpTarget
from graphparity.pytest_plugin import options
from graphparity.pytest_plugin.marker import MarkedCase, shown_spec
from graphparity.pytest_plugin.session import RECORDS
from graphparity.results.check import Check
from graphparity.results.result import Result
from graphparity.results.text import headline
from graphparity.store import migrate

T = TypeVar("T")

_VOLATILE = ("PYTEST_", "PWD", "OLDPWD")

Modes = str | Sequence[str]
_IDLE = "this test has the parity marker but checked nothing; call parity.check() or parity.golden()"


class SharedMemo(Memo):
    def __init__(self, folder: Path | None) -> None:
        super().__init__()
        self._folder = folder

    def once(self, key: object, compute: Callable[[], T]) -> T:
        """`Memo.once`, keyed also by the directory and environment, since either may change the model."""
        environment = sorted(item for item in os.environ.items() if not item[0].startswith(_VOLATILE))
        return super().once([key, str(Path.cwd()), environment], compute)

    def obtain(self, name: str, compute: Callable[[], object]) -> object:
        with self.alone(name):
            return _through(self._folder / name, compute) if self._folder else compute()

    @contextmanager
    def alone(self, key: str) -> Iterator[None]:
        """Hold a file lock on `key` across xdist workers. The system frees the lock of one that dies."""
        with ExitStack() as stack:
            if self._folder is not None:
                with suppress(OSError):  # on a full disk, each worker does the work for itself
                    name = hashlib.sha256(os.fsencode(key)).hexdigest()
                    lock = stack.enter_context((self._folder / f"{name}.lock").open("a"))
                    fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def _through(path: Path, compute: Callable[[], Any]) -> Any:
    """Cache a value in a pickle. Only this run's workers write these, in a folder closed to other users."""
    if path.exists():
        return pickle.loads(path.read_bytes())
    value, draft = compute(), path.with_suffix(f".{os.getpid()}.draft")
    try:
        draft.write_bytes(pickle.dumps(value))
        draft.replace(path)
    except OSError:  # sharing only saves time
        with suppress(OSError):
            draft.unlink()
    return value


class GoldenError(ParityError):
    def __init__(self, report: GoldenReport) -> None:
        super().__init__(Result(report.checks))
        self.report = report

    def __str__(self) -> str:
        return str(self.report)


class Parity:
    """The `parity` fixture. Arguments are `graphparity.check`'s; the marker and options give defaults."""

    def __init__(self, request: pytest.FixtureRequest, memo: SharedMemo) -> None:
        self.cell: MarkedCase = getattr(request, "param", MarkedCase())
        self.model, self.mode, self.dtype = self.cell.model, self.cell.mode, self.cell.dtype
        self.records: list[dict[str, Any]] = []  # plain data, which xdist can send
        self.reported = 0  # how many of them a report has taken
        self._item, self._memo = request.node, memo
        self._options = options.read_settings(request.config)
        self._goldens = 0

    def check(self, model: Model | None = None, mode: Modes | None = None, **given: Any) -> Result:
        """Fail the test unless every mode passes."""
        __tracebackhide__ = True
        return self._require(self.run(model, mode, **given))

    __call__ = check

    def run(self, model: Model | None = None, mode: Modes | None = None, **given: Any) -> Result:
        """Like `check`, but return the result without failing the test."""
        case = self._case(model, mode, given)
        result = run_case(case, memo=self._memo_for(case))
        self._note(result.checks)
        return result

    def record(self, result: Result) -> Result:
        """Report a result that was computed elsewhere, and fail the test unless it passes."""
        __tracebackhide__ = True
        self._note(result.checks)
        return self._require(result)

    def golden(
        self, model: Model | None = None, mode: Modes | None = None, *, name: str | None = None, **given: Any
    ) -> Result:
        """Fail the test unless the reference and every mode match this test's golden file."""
        __tracebackhide__ = True
        case = self._case(model, mode, given)
        place = self._place(name, case.reference)
        siblings = [mode for mode in map(parse_mode, self.cell.siblings) if mode != case.reference]
        shared = replace(case, modes=(*siblings, *case.modes))
        target = ModelTarget(*place, shared, case.modes, upgrade_flag="--parity-upgrade")
        return self._golden(target, self._memo_for(case))

    def check_op(
        self, reference: Any, candidate: Any, inputs: Any = (), kwargs: Any = None, **given: Any
    ) -> Result:
        """`graphparity.check_op`, failing the test unless it passes."""
        __tracebackhide__ = True
        return self.record(check_op(reference, candidate, inputs, kwargs, **self._on_device(given)))

    def golden_op(
        self, reference: Any, candidate: Any, inputs: Any = (), kwargs: Any = None, **given: Any
    ) -> Result:
        """Fail the test unless both sides of an op, on the stored inputs, match its golden file."""
        __tracebackhide__ = True
        case = OpCase.build(reference, candidate, inputs, kwargs, **self._on_device(given))
        return self._golden(OpTarget(*self._place(case.options.name), case), self._memo)

    def _memo_for(self, case: Case) -> Memo:
        """A test may change what an engine or a factory gives, so such a reference is run each time."""
        return self._memo if may_keep_reference(case) else Memo()

    def _golden(self, target: GoldenTarget[Any], memo: Memo) -> Result:
        __tracebackhide__ = True
        if self._options.update:
            with self._memo.alone(str(target.path)):
                report = update_golden(
                    target, memo=memo, force=self._options.force, upgrade=self._options.upgrade
                )
        else:
            report = check_golden(target, memo=memo)
        self._note(report.checks, f"  (golden: {report.outcome})")
        if report.outcome in (GoldenState.CREATED, GoldenState.UPDATED):
            self.records[-1]["more"] = [f"wrote {target.path}", *report.lines]
        elif report.outcome is GoldenState.MATCHES:
            self.records[-1]["more"] = report.lines
        result = Result(report.checks)
        if report.exit_code:
            self._skip_if_unavailable(result)
            raise GoldenError(report)
        return result

    def _case(self, model: Model | None, mode: Modes | None, given: dict[str, Any]) -> Case:
        if (model := model or self.model) is None:
            raise UsageError(
                'no model was named; pass one, or add @pytest.mark.parity(models=["tiny:llama"])'
            )
        merged = {"dtype": self.dtype, **self.cell.options, **self._on_device(given)}
        return make_case(model, (self.mode or registry.DEFAULT_MODE) if mode is None else mode, **merged)

    def _on_device(self, given: dict[str, Any]) -> dict[str, Any]:
        return {"device": self._options.device, **given} if self._options.device else given

    def _place(self, name: str | None, reference: Mode | None = None) -> tuple[str, Path, str, str]:
        """A golden file's name and path, and the commands that check it and update it."""
        item, cell, config = self._item, self.cell, self._item.config
        if name is None:
            self._goldens += 1
            test = item.name.replace(cell.id(), cell.id(with_mode=False), 1).removesuffix("[]")
            name = f"{item.parent.nodeid}::{test}" + (f" {self._goldens}" if self._goldens > 1 else "")
            name += f" against {reference}" if reference and reference.parts else ""
            engine = engine_of(reference) if reference else None
            names = migrate.golden_names(name, engine.env if engine else {})
            name = next((n for n in names if (self._options.golden_dir / file_name(n)).exists()), names[0])
        path = self._options.golden_dir / file_name(name)
        words = ["pytest", config.cwd_relative_nodeid(f"{item.parent.nodeid}::{item.name}")]
        words += [f"--parity-mode={shown_spec(mode)}" for mode in config.getoption("parity_mode") or ()]
        words += [f"--parity-device={self._options.device}"] * bool(self._options.device)
        path = Path(os.path.relpath(path)) if path.is_relative_to(Path.cwd()) else path
        return name, path, shlex.join(words), shlex.join([*words, "--parity-update"])

    def _note(self, checks: Sequence[Check], suffix: str = "") -> None:
        self.records += [{"line": headline(check) + suffix, "check": to_data(check)} for check in checks]

    def _require(self, result: Result) -> Result:
        __tracebackhide__ = True
        self._skip_if_unavailable(result)
        return result.assert_ok()

    def _skip_if_unavailable(self, result: Result) -> None:
        __tracebackhide__ = True
        failing = [check for check in result.checks if not check.ok]
        if failing and all(check.unavailable for check in failing) and not self._options.no_skip:
            pytest.skip("; ".join(dict.fromkeys(reason for check in failing for reason in check.reasons)))


def amend_report(report: pytest.TestReport, call: pytest.CallInfo[None], parity: Parity) -> None:
    error = call.excinfo
    if report.failed and error and error.errisinstance((ParityError, UsageError)):
        report.longrepr = error.getrepr(style="value", chain=False)
    elif report.when == "call" and report.passed and parity.cell.marked and not parity.records:
        report.outcome, report.longrepr = "failed", _IDLE
    setattr(report, RECORDS, json.dumps(parity.records[parity.reported :]))
    parity.reported = len(parity.records)
