"""The pytest plugin. It loads in every pytest run, so its hooks only delegate, and import late."""

from __future__ import annotations  # an older pytest lacks some of the types that are named here

from collections.abc import Generator
from typing import TYPE_CHECKING, Any, cast

import pytest

from graphparity.pytest_plugin import options
from graphparity.pytest_plugin.session import Scratch, Summary

if TYPE_CHECKING:
    from graphparity.pytest_plugin.fixture import Parity, SharedMemo

# Plain attributes, and not pytest's stash: an older pytest has none, and must still start.
_SCRATCH, _PARITY = "graphparity-scratch", "_graphparity_fixture"
_OLDEST_PYTEST = 7


def pytest_addoption(parser: pytest.Parser) -> None:
    options.declare(parser)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", options.MARKER_HELP)
    config.pluginmanager.register(Scratch(config), _SCRATCH)
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Summary(config))


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    # A project may have a `parity` of its own; only ours asks for the memo.
    if "_parity_memo" in metafunc.fixturenames or metafunc.definition.get_closest_marker("parity"):
        if int(pytest.__version__.partition(".")[0]) < _OLDEST_PYTEST:
            needed = f"pytest {_OLDEST_PYTEST} or later, and this is {pytest.__version__}"
            pytest.fail(f"graphparity's fixture and marker need {needed}; upgrade pytest", pytrace=False)
        from graphparity.pytest_plugin.marker import parametrize

        parametrize(metafunc)


@pytest.fixture(scope="session")
def _parity_memo(pytestconfig: pytest.Config) -> SharedMemo:
    from graphparity.pytest_plugin.fixture import SharedMemo

    return SharedMemo(cast(Scratch, pytestconfig.pluginmanager.get_plugin(_SCRATCH)).folder)


@pytest.fixture
def parity(request: pytest.FixtureRequest, _parity_memo: SharedMemo) -> Parity:
    """Check fast modes against their reference: `parity.check()`, `parity.golden()`, `parity.record()`."""
    from graphparity.pytest_plugin.fixture import Parity

    setattr(request.node, _PARITY, fixture := Parity(request, _parity_memo))
    return fixture


# The older style of wrapper, because the plugin must not break an older pytest by being installed.
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
    outcome = yield
    if fixture := getattr(item, _PARITY, None):
        from graphparity.pytest_plugin.fixture import amend_report

        amend_report(outcome.get_result(), call, fixture)
