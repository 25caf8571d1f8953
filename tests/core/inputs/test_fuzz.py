"""Real files, damaged in seeded ways. Only UsageError may come out, and damage must not hide a fault.

GRAPHPARITY_FUZZ_ROUNDS=20000 makes it a longer search.
"""

import json
import os
import random
import re
import tomllib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from graphparity import UsageError
from graphparity.base import registry
from graphparity.case import Case
from graphparity.checks.traces import compare_recordings
from graphparity.config.project import read_project
from graphparity.judges.comparison import compare
from graphparity.mode import parse_mode, part_class
from graphparity.store.baseline import read_golden, read_trace, write_trace
from graphparity.store.envelope import read_fields, write_fields
from graphparity.workloads.prompts.file import read_prompts
from stored_samples import READERS, SAMPLES

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in square")

ROUNDS = int(os.environ.get("GRAPHPARITY_FUZZ_ROUNDS", "200"))
ODD = [None, True, 0, -1, 1, 2**31, 2**70, 10**400, 0.5, -1e308, 1e308, "nan", "inf", "-inf", "", "x", "²"]
ODD += ["\0", "x" * 5000, [], {}, [[]], [None], [-1], {"a": {}}]
SCRAPS = [*"\"'\\,;:=.+-()[]{}\n\r\t\0 é\ufeff", "\\ud800", "0x" + "f" * 4000, "1e999", "None", "null", "**"]

CONFIG = """\
golden_dir = "golden"
defaults = { seed = 1, env = { A = "1", B = false }, atol = 0.1, timeout = 9, reference = "eager" }
op = [{ name = "o", reference = "a:b", candidate = "graph", inputs = "a:c", kwargs = { k = 1 }, rtol = 0.1 }]
[[case]]
name = "a"
models = ["tiny:llama", "b"]
modes = ["compile", "graph(sizes=[1,2])"]
dtype = "bf16"
prompts = ["a", [1, 2], [{ role = "user", content = "Hi" }]]
golden_answers = ["a", "b", "c"]
exclude = [{ model = "b", mode = "compile" }]
known_failure = [{ reason = "r", model = "b" }]
[[case]]
model = "c"
prompt_file = "p.txt"
"""
PROMPTS = [
    "text",
    [1, 2],
    {"prompt": "a", "id": 1},
    {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}], "tools": [{"a": 1}]},
    {"body": {"messages": [{"role": "user", "content": "Hi"}], "chat_template_kwargs": {"a": 1}}},
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def places(data):
    for key in data if isinstance(data, dict) else range(len(data)):
        yield data, key
        if isinstance(data[key], dict | list):
            yield from places(data[key])


def reshaped(data, draw):
    data = json.loads(json.dumps(data))
    every = list(places(data))
    holder, key = draw.choice(every)
    match draw.randrange(6):
        case 0:
            del holder[key]
        case 1 if isinstance(holder, list):
            holder.insert(key, holder[key])
        case 2 if type(holder[key]) in (int, float):
            holder[key] *= draw.choice([-1, 2, 1000, 10**9])
        case 3:
            other, its_key = draw.choice(every)
            holder[key] = json.loads(json.dumps(other[its_key]))
        case _:
            holder[key] = draw.choice(ODD)
    return data


def garbled(text, draw):
    for _ in range(draw.randint(1, 2)):
        start, other = draw.randrange(len(text) + 1), draw.randrange(len(text) + 1)
        scrap = draw.choice(["", draw.choice(SCRAPS), draw.choice(SCRAPS), text[other : other + 12]])
        text = text[:start] + scrap + text[start + draw.choice([0, 0, 0, 1, 1, 5, 40, len(text)]) :]
    return text


def damaged(name, text, load=json.loads, dump=json.dumps):
    """Each round leaves its file on disk, so a failure leaves the one that caused it."""
    draw, data = random.Random(name), load and load(text)
    for _ in range(ROUNDS):
        spoilt = dump(reshaped(data, draw)) if load and draw.random() < 0.75 else garbled(text, draw)
        Path(name).write_bytes(spoilt.encode())
        yield Path(name)


def refusals(paths, read):
    count = 0
    for path in paths:
        try:
            read(path)
        except UsageError:
            count += 1
    return count


def inline_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {inline_toml(x)}" for key, x in value.items()) + "}"
    return f"[{', '.join(map(inline_toml, value))}]" if isinstance(value, list) else json.dumps(value or 0)


@pytest.mark.parametrize("name", READERS)
def test_a_damaged_stored_file_is_read_or_refused(name):
    READERS[name](SAMPLES / name)
    assert 0 < refusals(damaged(name, (SAMPLES / name).read_text()), READERS[name]) < ROUNDS


def test_a_damaged_config_is_read_or_refused():
    def dump(data):
        return "".join(f"{key} = {inline_toml(value)}\n" for key, value in data.items())

    Path("p.txt").write_text("a")
    assert 0 < refusals(damaged("graphparity.toml", CONFIG, tomllib.loads, dump), read_project) < ROUNDS


@pytest.mark.parametrize(
    ("name", "text", "load"),
    [
        ("p.json", json.dumps({"prompts": PROMPTS}, indent=1), json.loads),
        ("p.jsonl", "\n".join(map(json.dumps, PROMPTS)), None),
        ("p.txt", json.dumps(PROMPTS), json.loads),
        ("p.csv", 'sep=;\nTitle\nid;prompt\n1;"a\n""b"""\n2;c\n', None),
        ("p.tsv", "text\tid\na\t1\n", None),
    ],
    ids=lambda value: str(value)[:7],
)
def test_a_damaged_prompt_file_is_read_or_refused(name, text, load):
    assert 0 < refusals(damaged(name, text, load), read_prompts) < ROUNDS


def test_a_damaged_mode_is_refused_or_survives_a_round_trip():
    draw, parsed = random.Random(0), 0
    examples = [part_class(name).example or name for name in registry.PARTS]
    for _ in range(5 * ROUNDS):
        spec = "+".join(draw.sample(examples, draw.choice([1, 1, 2])))
        if draw.random() < 0.5 and (values := list(re.finditer(r'"[^"]*"|\[.*?\]|\d+|True', spec))):
            found = draw.choice(values)
            spec = spec[: found.start()] + repr(draw.choice(ODD)) + spec[found.end() :]
        else:
            spec = garbled(spec, draw)
        try:
            mode = parse_mode(spec)
        except UsageError:
            continue
        parsed += 1
        assert parse_mode(str(mode).encode().decode()) == mode, spec
    assert parsed


def test_no_damage_to_a_golden_file_hides_a_fault():
    golden = read_golden(SAMPLES / "golden.json")
    right = replace(golden.measured.anchor, forced=True)
    wrong = replace(right, vocab_mean=right.vocab_mean + np.array([0, 0, 0, 0.01]))

    def passes(golden, trace):
        if not golden.measured:  # its case is stale
            return False
        found = compare(golden.workload, golden.trace, trace, golden.measured)
        return not found.findings and not found.doubts

    assert passes(golden, right)
    write_trace(Path("whole.json"), golden)
    for path in damaged("golden.json", Path("whole.json").read_text()):
        with suppress(UsageError):
            assert not passes(read_golden(path), wrong)


@pytest.mark.parametrize("side", ["reference", "candidate"])
def test_no_damage_to_a_trace_hides_a_fault(side):
    def passes(reference, candidate):
        result = compare_recordings(reference, candidate, Case.build(model="traces", modes=[]))
        assert str(result)
        return result.ok

    sides = {name: read_trace(SAMPLES / f"{name}.json") for name in ("reference", "candidate")}
    assert passes(**sides)
    trace = sides["candidate"].trace
    for column in (trace.token_logprobs, trace.top_logprobs, trace.probe_logprobs):
        column[-1] -= 0.01
    write_trace("whole.json", sides[side])
    for path in damaged(f"{side}.json", Path("whole.json").read_text()):
        with suppress(UsageError):
            assert not passes(**sides | {side: read_trace(path)})


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("golden.json", r'("worst":[\d.]+)e-0', r"\1e+0"),
        ("golden.json", r'"logit_scale":', '"logit_scale":99999'),
        ("golden.json", r'"logit_scale":', '"jump":5,"logit_scale":'),
        ("golden.json", '"vocab_mean"', '"vocab_mea"'),
        ("op-golden.json", r'"reach": \[', '"reach": [99999'),
        ("op-golden.json", '"reach"', '"unwritten": [0], "reach"'),
        ("reference.json", r'("worst": [\d.]+)e-0', r"\1e+0"),
    ],
)
def test_damage_that_would_widen_a_limit_is_refused_and_a_formatter_is_not(name, old, new):
    path, read = Path(name), READERS[name]
    if name == "reference.json":
        write_trace(path, read(SAMPLES / name))
    else:
        write_fields(path, read_fields(SAMPLES / name, 1), 2 if name == "golden.json" else 3)
    text = path.read_text()
    path.write_text(re.sub(r"\.0\b", "", json.dumps(json.loads(text), indent=4, sort_keys=True)))
    read(path)
    path.write_text(re.sub(old, new, text, count=1))
    with pytest.raises(UsageError, match="do not fit its checksum"):
        read(path)
