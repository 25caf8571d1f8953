from types import SimpleNamespace

import pytest

from graphparity.explain.ingredient import SettingSearch
from graphparity.mode import parse_mode


@pytest.mark.parametrize("culprits", [["--d"], ["--a", "--e"], ["--b", "--c", "--e"]])
def test_it_finds_the_settings_that_fail_only_together(culprits):
    def attempt(workload, mode):
        return SimpleNamespace(findings=set(culprits) <= set(mode.parts[0].words))

    ours, theirs = (
        parse_mode(f'server(launch="serve {flags}")').parts[0] for flags in ("--z", "--a --b 1 --c --d --e")
    )
    search = SettingSearch(SimpleNamespace(attempt=attempt, progress=str), None, ours, theirs)
    assert list(search.narrow())[-1] == culprits
