from dataclasses import replace

import pytest

from graphparity import UsageError
from graphparity.base.sampling import Sampling, Samplings
from graphparity.case import Case
from graphparity.checks.api import make_case
from graphparity.judges.coverage import measure_coverage
from graphparity.runner import Facts
from graphparity.workloads.build import build_workload
from graphparity.workloads.draws import draw_workload
from graphparity.workloads.prompts.file import read_prompts
from graphparity.workloads.shapes import plan_shapes

FACTS = Facts(vocabulary=256, context=2048, windows=(32,), landmarks=(300,), scores_prompts=True)


def build(mode="graph", facts=FACTS, **options):
    case = make_case("any", mode, **options)
    traits = case.modes[0].traits
    workload = build_workload(case, traits, facts, lambda texts: [list(text.encode()) for text in texts])
    return workload, measure_coverage(
        workload, [r.steps for r in workload.requests], traits, facts, replace(facts, reloads_weights=True)
    )


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("mode", ["compile", "graph", "graph(sizes=[3,16])", "graph(sizes=[1,2,4,8,16,32])"])
def test_the_default_workload_reaches_every_trigger(mode, seed):
    assert build(mode, seed=seed)[1].missed == ()


def test_the_same_seed_gives_the_same_workload_and_another_gives_another():
    assert build(seed=1)[0].digest == build(seed=1)[0].digest != build(seed=2)[0].digest


def test_effort_trades_steps_for_reach_and_coverage_says_what_was_given_up():
    built = [build(effort=effort) for effort in ("quick", "default", "thorough")]
    quick, default, thorough = (sum(r.steps for r in workload.requests) for workload, _ in built)
    assert quick < default < thorough
    assert "a decode of 128 steps" in built[0][1].missed


def test_rows_of_a_batch_all_differ():
    for batch in build()[0].batches:
        assert len({request.prompt for request in batch.requests}) == len(batch.requests)


@pytest.mark.parametrize("context", [8, 100, 1024])
def test_no_request_passes_the_end_of_the_context_and_one_ends_there(context):
    workload, _ = build(facts=Facts(vocabulary=256, context=context))
    assert max(request.positions for request in workload.requests) == context


def test_given_prompts_run_in_order_and_no_others_do():
    workload, coverage = build(prompts=["a", [7, 8], "c"], batch_size=2, steps=3)
    assert [[r.prompt for r in batch.requests] for batch in workload.batches] == [[(97,), (7, 8)], [(99,)]]
    assert "bucket 8 full" in coverage.missed


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", "café\r\n\r\ntwo\r\n"),
        ("p.csv", 'My prompts\r\n\r\nID;Prompt \r\n1;café\r\n;\r\n2;"two"\r\n'),
        ("p.tsv", "text\ncafé\ntwo"),
        ("p.JSON", '["café", {"text": "two"}]'),
        ("p.jsonl", '{"Prompt": "café"}\r\n\r\n"two"'),
    ],
)
def test_prompt_files_read_the_same_however_they_were_saved(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_prompts(tmp_path / name) == ("café", "two")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", b"one\ncaf\xe9", "line 2: not UTF-8"),
        ("p.jsonl", b'"one"\n{', "line 2"),
        ("p.txt", b"\n", "empty"),
        ("p.csv", b"prompt\nWell, then", "line 2: it has 2 cells"),
        ("p.csv", b'prompt\na\n"b', "line 3"),
        ("p.csv", b"a\nb", "no column headed"),
    ],
)
def test_a_broken_prompt_file_is_refused_with_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read_prompts(tmp_path / name)


def test_a_position_past_4096_waits_for_a_thorough_check():
    facts = replace(FACTS, context=32768, landmarks=(4096, 8192))
    missed = {effort: build(facts=facts, effort=effort)[1].missed for effort in ("default", "thorough")}
    assert missed["default"]
    assert all("8192" in gap for gap in missed["default"])
    assert missed["thorough"] == ()


def test_prompt_positions_cost_three_rows_and_an_engine_is_not_asked_for_them():
    scored = [(len(batch.requests), len(batch.rows)) for batch in build()[0].batches if batch.scored]
    assert scored == [(32, 1), (32, 2)]
    workload, coverage = build("generate(prefill_chunk_size=16)")
    assert not any(workload.scored)
    assert "the scores of prompt positions" in coverage.missed


@pytest.mark.parametrize("weights", [1, 10**9])
@pytest.mark.parametrize("seed", range(3))
def test_the_default_workload_has_each_edge_of_a_tile(seed, weights):
    case = Case.build(model="any", modes=["graph"], seed=seed)
    shapes = plan_shapes(case, case.modes[0].traits, Facts(1000, 4096, weight_count=weights))
    lengths = [[row.length for row in shape.rows] for shape in shapes]
    masked, unmasked = ({max(x) for x in lengths if (len(set(x)) > 1) == wanted} for wanted in (True, False))
    assert masked | unmasked >= {1, 9, 17, 33, 65, 129} and masked & unmasked >= {129, 256}
    assert 129 in {len(each) * max(each) for each in lengths}


@pytest.mark.parametrize("size", [None, 1, 7])
def test_a_sampled_workload_has_every_prompt(size):
    prompts = [(5, number) for number in range(300)]
    case = Case.build(model="any", modes=["graph"], prompts=prompts, effort="quick", batch_size=size)
    workload = draw_workload(
        case, Samplings((Sampling(),)), case.modes[0].traits, Facts(1000, 4096), lambda texts: []
    )
    assert {request.prompt for request in workload.requests} == set(prompts)
