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
from graphparity.golden.target import file_name
from graphparity.store.baseline import read_golden, read_trace, stored_fields, write_trace
from stored_samples import SAMPLES


def test_a_file_is_a_trace_with_a_line_for_each_step_and_for_its_anchor(blessed):
    for key, longest in ((b'"top_ids"', 550), (b'"probe_logprobs"', 350)):
        lines = [line for line in blessed.splitlines() if key in line]
        assert len(lines) == 8 and max(map(len, lines)) < longest
    write_trace(GOLDEN, read_trace(GOLDEN))
    assert GOLDEN.read_bytes() == blessed


def content():
    return stored_fields(read_golden(GOLDEN))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_crlf_and_a_byte_order_mark_change_nothing(blessed, encoding):
    plain = content()
    GOLDEN.write_text(blessed.decode(), encoding=encoding, newline="\r\n")
    assert content() == plain


@pytest.mark.parametrize(
    ("pattern", "replacement", "said"),
    [
        (r'(?s)"top_ids".*', "", r"line \d+: it is truncated"),
        (r"(?s).*", "", "line 1: it is truncated"),
        (r' "name"', '<<<<<<< HEAD\n "name"', "line 6: it holds merge-conflict markers"),
        (r'"schema": 2', '"schema": 7', "schema 7, newer than 2; upgrade"),
        (r"(?s).*", "[]", "is not a golden file"),
        (r"^", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (r' +\{"token":.*\n', "", "needs an anchor for each step"),
        (r'(?s) +\{"token":.*?\n(.*?) +\{"probe_logprobs".*?\n', r"\1", "do not fit its checksum"),
        (r'"probe_logprobs":\[[^,]*,', '"probe_logprobs":[', "an anchor for each step and top id"),
        (r'"probe_logprobs":\[[^,]*', '"probe_logprobs":[NaN', "holds NaN"),
        (r'"logprob":[^,]*', '"logprob":NaN', "NaN or infinity"),
        (r'"logit_scale":[^,}]*', '"logit_scale":1e999', "finite logit_scale"),
        (r'"token":\d+', '"token":-1', "outside the vocabulary"),
        (r'"token":\d+', '"token":"a"', "token must be a whole number"),
        (r'"largest"', '"other"', "noise is incomplete"),
        (r'"noise"', '"other"', "lacks its noise"),
        (r'"worst": [^,}\n]*', '"worst": "inf"', "noise is negative or not finite"),
    ],
)
def test_a_file_that_cannot_be_trusted_is_refused_with_its_cause(blessed, pattern, replacement, said):
    GOLDEN.write_text(re.sub(pattern, replacement, blessed.decode(), count=1))
    with pytest.raises(UsageError, match=said):
        read_golden(GOLDEN)


@pytest.mark.parametrize(
    ("pattern", "replacement", "said"),
    [
        (r'  \{"request":0.*\n', "", "request 0 has 1 of 2 steps"),
        (r'"request":0', '"request":9', "not those of its workload"),
        (r'"values":\[[^,]*,', '"values":[', "not those of its workload"),
        (r'"values":\[[^,]*', '"values":[NaN', "holds NaN"),
    ],
)
def test_so_is_a_damaged_file_of_the_first_schema(tmp_path, pattern, replacement, said):
    text = re.sub(pattern, replacement, (SAMPLES / "golden.json").read_text(), count=1)
    (path := tmp_path / "golden.json").write_text(text)
    with pytest.raises(UsageError, match=said):
        read_golden(path)


def test_fields_that_a_later_release_adds_are_passed_over(blessed):
    plain = content()
    GOLDEN.write_text(json.dumps({**json.loads(blessed), "later": 1}))
    assert content() == plain


def test_a_reader_among_parallel_writers_always_finds_a_whole_file(blessed):
    golden = read_golden(GOLDEN)

    def write_and_read(number):
        write_trace(GOLDEN, replace(golden, name="x" * number))
        return read_golden(GOLDEN).workload

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(write_and_read, range(40))) == {golden.workload}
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
        write_trace(Path("golden/link.json"), read_golden(GOLDEN))
    assert Path("mine.txt").read_text() == "mine"
