import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphparity import UsageError
from graphparity.mode import parse_mode


@pytest.mark.parametrize(
    ("spec", "canonical"),
    [
        (" eager ", "eager"),
        ("graph + compile()", "compile+graph"),
        ("graph(sizes=(4, 1, 4))", "graph(sizes=[1,4])"),
        ("compile(backend='inductor', dynamic=True)", "compile(dynamic=True)"),
        ("compile+patch('b:f')+patch('a:f')", 'patch("b:f")+patch("a:f")+compile'),
    ],
)
def test_a_mode_has_one_canonical_spelling(spec, canonical):
    assert str(parse_mode(spec)) == canonical
    assert parse_mode(canonical) == parse_mode(spec)


@pytest.mark.parametrize(
    "spec",
    [
        "",
        "graph(",
        "graph*2",
        "compile+compile",
        "graph(sizes=[])",
        "graph(sizes='4')",
        "patch",
        "eager(1)",
        "(" * 999,
        r'draft(model="\ud800")',
        'compile(options={"a": {(1, 2): 3}})',
        pytest.param(f"ngram(k=0x{'f' * 4000})", id="a number too long to print"),
    ],
)
def test_a_wrong_spec_is_a_usage_error(spec):
    with pytest.raises(UsageError):
        parse_mode(spec)


def test_a_spec_is_never_evaluated(tmp_path):
    with pytest.raises(UsageError, match="must be a literal"):
        parse_mode(f"graph(sizes=open({str(tmp_path / 'ran')!r}, 'w'))")
    assert not (tmp_path / "ran").exists()


PIECES = [
    *"+(),=[]{}:-*. ",
    "graph",
    "compile",
    "patch",
    "sizes",
    "options",
    "1",
    "1e999",
    "None",
    '"a:b"',
    "\0",
]


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join) | st.text())
def test_any_text_is_refused_or_survives_a_round_trip(spec):
    mode = None
    with contextlib.suppress(UsageError):
        mode = parse_mode(spec)
    assert mode is None or parse_mode(str(mode)) == mode


def test_a_mode_has_one_canonical_string_however_its_defaults_are_written():
    assert {str(parse_mode(spec)) for spec in ("graph", "graph()", "graph(sizes=[8,4,2,1])")} == {"graph"}
    assert str(parse_mode("graph(sizes=[1,2,4,8])+compile")) == "compile+graph"
