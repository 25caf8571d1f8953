from pathlib import Path

import pytest

from graphparity import UsageError
from graphparity.config.project import read_project

CLEAN = '[defaults]\nbatch_size = 2\n[[case]]\nmodel = "café"\ndtype = "float16"\nenv = { Mixed = "1" }\n'


@pytest.fixture
def read(tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)

    def read(text, encoding="utf-8", name="graphparity.toml"):
        Path(name).write_bytes(text.encode(encoding))
        return read_project().entries

    return read


def test_letter_case_dashes_and_blank_lines_change_nothing(read):
    typed = (
        '\n[Tool.GraphParity.Defaults]\n\nBatch-Size = 2\n[[Tool.GraphParity.CASE]]\nModel = "café"\n'
        'DTYPE = "Float16"\nEnv = { Mixed = "1" }'
    )
    assert read(typed, name="pyproject.toml") == read(CLEAN)


@pytest.mark.parametrize(
    ("text", "encoding", "said"),
    [
        (CLEAN, "cp1252", "line 4: not UTF-8"),
        (CLEAN.replace("é", "e"), "utf-16-le", "line 1: .* no byte-order mark"),
        ("My checks\n" + CLEAN, "utf-8", "line 1: not valid TOML"),
        (CLEAN + "seed = 1;", "utf-8", "line 7: not valid TOML"),
        (CLEAN + 'Model = "b"', "utf-8", "line 7: model is given twice"),
        (CLEAN + "STPES = 1", "utf-8", "line 7: unknown key 'STPES'; did you mean 'steps'"),
        (CLEAN + 'effort = "Quick"', "utf-8", "line 7: .* did you mean 'quick'"),
        (CLEAN + 'prompts = ["""\nseed = 1\n[x]\n"""]\nseed = -1', "utf-8", "line 11: seed must"),
        (CLEAN + "prompts = [\n" + '"a",\n' * 5000 + "]\nseed = -1", "utf-8", "line 5009: seed must"),
        (CLEAN + "seed = 0x" + "f" * 5000, "utf-8", "thousands of digits"),
        (CLEAN + 'prompt_file = "\\u0000"', "utf-8", "line 7: cannot read"),
    ],
    ids=lambda value: value[-16:],
)
def test_a_config_that_cannot_be_read_is_refused_with_its_cause_and_line(read, text, encoding, said):
    with pytest.raises(UsageError, match=said):
        read(text, encoding)
