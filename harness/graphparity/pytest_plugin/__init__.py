"""The pytest plugin. It loads in every pytest run, so its hooks only delegate, and import late."""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from graphparity.pytest_plugin import options
from graphparity.pytest_plugin.scratch import Scratch
from graphparity.pytest_plugin.summary import Summary

if TYPE_CHECKING:
    from graphparity.pytest_plugin.fixture import Parity
    from graphparity.pytest_plugin.references import References

_SCRATCH = pytest.StashKey[Scratch]()
_PARITY = pytest.StashKey["Parity"]()


def pytest_addoption(parser: pytest.Parser) -> None:
    options.declare(parser)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", options.MARKER_HELP)
    config.stash[_SCRATCH] = scratch = Scratch(config)
    config.pluginmanager.register(scratch)
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Summary(config))


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    # A project may have a `parity` of its own; only ours asks for the references.
    if "_parity_references" in metafunc.fixturenames or metafunc.definition.get_closest_marker("parity"):
        from graphparity.pytest_plugin.marker import parametrize

        parametrize(metafunc)


@pytest.fixture(scope="session")
def _parity_references(pytestconfig: pytest.Config) -> "References":
    from graphparity.pytest_plugin.references import References

    return References(pytestconfig.stash[_SCRATCH].folder)


@pytest.fixture
def parity(request: pytest.FixtureRequest, _parity_references: "References") -> "Parity":
    """Check fast modes against their reference: `parity.check()`, `parity.golden()`, `parity.record()`."""
    from graphparity.pytest_plugin.fixture import Parity

    request.node.stash[_PARITY] = fixture = Parity(request, _parity_references)
    return fixture


# The older style of wrapper, because the plugin must not break an older pytest by being installed.
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
    outcome = yield
    if _PARITY in item.stash:
        from graphparity.pytest_plugin.outcome import amend_report

        amend_report(outcome.get_result(), call, item.stash[_PARITY])
