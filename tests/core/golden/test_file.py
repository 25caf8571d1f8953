import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from adopted_project import GOLDEN
from graphparity import UsageError
from graphparity.golden.file import file_name, read_golden, write_golden


def test_a_file_has_a_line_and_about_500_bytes_for_each_step(blessed):
    lines = [line for line in blessed.splitlines() if b'"probes"' in line]
    assert len(lines) == 8
    assert all(len(line) < 550 for line in lines)
    write_golden(GOLDEN, read_golden(GOLDEN))
    assert GOLDEN.read_bytes() == blessed


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_crlf_and_a_byte_order_mark_change_nothing(blessed, encoding):
    plain = read_golden(GOLDEN)
    GOLDEN.write_text(blessed.decode(), encoding=encoding, newline="\r\n")
    assert read_golden(GOLDEN) == plain


@pytest.mark.parametrize(
    ("pattern", "replacement", "said"),
    [
        (r'(?s)"probes".*', "", r"line \d+: it is truncated"),
        (r"(?s).*", "", "line 1: it is truncated"),
        (r' "name"', '<<<<<<< HEAD\n "name"', "line 5: it holds merge-conflict markers"),
        (r'"schema": 1', '"schema": 7', "format version 7, newer than 1; upgrade"),
        (r"(?s).*", "[]", "is not a golden file"),
        (r"^", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (r'  \{"request":0.*\n', "", "request 0 has 3 of 4 steps"),
        (r'"request":0', '"request":9', "not those of its workload"),
        (r'"values":\[[^,]*,', '"values":[', "lacks some of its probes"),
        (r'"values":\[[^,]*', '"values":[NaN', "NaN or infinity"),
        (r'"logit_scale":[^,}]*', '"logit_scale":1e999', "NaN or infinity"),
        (r'"token":\d+', '"token":-1', "outside the vocabulary"),
        (r'"token":\d+', '"token":"a"', "token must be a whole number"),
        (r'"largest"', '"other"', "noise is incomplete"),
        (r'"noise"', '"other"', "lacks its noise"),
        (r'"worst":[^,}]*', '"worst":"inf"', "noise is negative or not finite"),
    ],
)
def test_a_file_that_cannot_be_trusted_is_refused_with_its_cause(blessed, pattern, replacement, said):
    GOLDEN.write_text(re.sub(pattern, replacement, blessed.decode(), count=1))
    with pytest.raises(UsageError, match=said):
        read_golden(GOLDEN)


def test_fields_that_a_later_release_adds_are_passed_over(blessed):
    plain = read_golden(GOLDEN)
    GOLDEN.write_text(json.dumps({**json.loads(blessed), "later": 1}))
    assert read_golden(GOLDEN) == plain


def test_a_reader_among_parallel_writers_always_finds_a_whole_file(blessed):
    golden = read_golden(GOLDEN)

    def write_and_read(number):
        write_golden(GOLDEN, replace(golden, name="x" * number))
        return read_golden(GOLDEN).steps

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(write_and_read, range(40))) == {golden.steps}
    assert list(GOLDEN.parent.iterdir()) == [GOLDEN]


@given(st.text())
@example("../../outside")
@example("/absolute")
@example("..")
@example("x" * 1000)
def test_no_name_leaves_the_golden_folder(name):
    assert re.fullmatch(r"\w[\w.-]{0,140}\.json", file_name(name), re.ASCII)


def test_names_that_look_alike_get_files_of_their_own():
    assert len({file_name(name) for name in ("a/b", "a b", "a-b", "模型", "模式")}) == 5


def test_a_link_that_leaves_the_folder_is_not_written_through(blessed):
    Path("mine.txt").write_text("mine")
    Path("golden/link.json").symlink_to("../mine.txt")
    with pytest.raises(UsageError, match="leaves the golden folder"):
        write_golden(Path("golden/link.json"), read_golden(GOLDEN))
    assert Path("mine.txt").read_text() == "mine"
