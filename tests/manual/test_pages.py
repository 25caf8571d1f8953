"""Every page is followed. `pytest -s -m slow tests/manual` prints what ran, and why the rest did not."""

import re
import runpy

import pytest

from graphparity.base import registry
from manual.following import Reader
from manual.pages import PAGES, ROOT, text_under

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

# The fewest examples that really run, so that no change can quietly turn them all into reading.
AT_LEAST = {
    **{"kernel.md": 2, "model.md": 3, "port.md": 4, "engine.md": 2, "sampler.md": 4, "ci.md": 4},
    **{"audit.md": 1, "fast-paths.md": 4, "modes.md": 3, "ops.md": 3, "own-mode.md": 4, "requests.md": 2},
    "trace-format.md": 3,
}


@pytest.fixture
def follow(tmp_path, monkeypatch):
    yield lambda page: Reader(page, tmp_path / "project", monkeypatch).examples()
    registry.known_parts.cache_clear()  # of the modes that a page installed


@pytest.fixture
def written(tmp_path):
    def write(text):
        (tmp_path / "page.md").write_text(text)
        return tmp_path / "page.md"

    return write


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def fenced(language, text):
    return f"```{language}\n{text}\n```\n"


@every_page
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"


@every_page
def test_every_command_flag_mode_function_and_argument_that_a_page_names_exists(page, follow):
    list(follow(page))


@pytest.mark.slow
@every_page
def test_the_examples_that_need_no_inductor_engine_or_download_run(page, follow):
    ran = 0
    for example in follow(page):
        print(
            f"{'READ' if example.obstacle else 'RUN'}  {example.place}  {example.obstacle or ''}", flush=True
        )
        if not example.obstacle:
            example.run()
            ran += 1
    assert ran >= AT_LEAST.get(page.name, 0)


@pytest.mark.parametrize(
    ("text", "wrong"),
    [
        (fenced("sh", "graphparity chek tiny:llama"), "chek"),
        (fenced("sh", "pip install . && .venv/bin/graphparity check big/model \\\n --stepz 3"), "stepz"),
        (fenced("console", "$ graphparity check big/model --mode grahp"), "grahp"),
        (fenced("", "graphparity check --reference 'graph(size=4)'"), "size"),
        (fenced("sh", "graphparity check big/model --dtype float12"), "float12"),
        (fenced("sh", "graphparity golden check [NAME...] [--prune]"), "prune"),
        (fenced("sh", "graphparity audit --only stale-pudding"), "pudding"),
        (fenced("sh", "pytest --parity-updates"), "updates"),
        (fenced("sh", "python benchmarks/fast_paths.py --sedes 3"), "sedes"),
        (fenced("python", "from graphparity import chek"), "chek"),
        (fenced("python", "chek_op(reference, kernel)"), "chek_op"),
        (fenced("python", "check(MODEL, 'vllm', stepz=STEPS)"), "stepz"),
        (fenced("python", "mode = 'grahp'\ncheck('big/model', mode)"), "grahp"),
        (fenced("python", "check('big/model').assert_okay()"), "assert_okay"),
        (fenced("python", "check_op(reference, kernel, inputs, rtoll=1)"), "rtoll"),
        (fenced("python", "compare_logprobs({'model': 'm', 'cudagraph_sizes': [1]}, P)"), "cudagraph_sizes"),
        (fenced("python", "compare_outputs(eager, fast, waive=True)"), "waive"),
        (fenced("python", "def test(parity):\n    parity.gold()"), "gold"),
        (fenced("python", "@pytest.mark.parity(modes=['grahp'])\ndef test(parity): ..."), "grahp"),
        (fenced("toml", '[[case]]\nmodel = "big/model"\nstepz = 3'), "stepz"),
        ("Use `--no-twins`.", "twins"),
        ("| A |\n|---|\n| `graphparity gate --xunit FILE` |", "xunit"),
        ("Write `ngram(k=N, look=...)`.", "look"),
        ("Call `assert_model(name)`.", "assert_model"),
        ("Set `golden_folder`.", "no such name"),
        ("See `tests/engines`.", "tests/engines"),
    ],
)
def test_a_page_that_names_what_does_not_exist_fails(text, wrong, follow, written):
    with pytest.raises(AssertionError, match=f"page.md, .*: .*{wrong}"):
        list(follow(written(text)))


def test_a_gate_that_could_run_here_is_still_never_sent_to_a_cluster(follow, written):
    config = fenced("toml", '[[case]]\nmodel = "tiny:llama"\nmode = "graph"')
    examples = follow(written(config + fenced("sh", "graphparity gate\ngraphparity gate --ray auto")))
    assert [example.obstacle for example in examples] == [None, None, "it names ray"]


def test_an_example_that_ends_otherwise_than_its_page_says_fails(follow, written):
    (example,) = follow(written(fenced("sh", "graphparity modes  # exits 1")))
    with pytest.raises(AssertionError, match="graphparity modes"):
        example.run()


@pytest.mark.parametrize(
    "text",
    [
        fenced("sh", "graphparity check tiny:llama --mode 'server(\"http://127.0.0.1:1\")' --atol 1"),
        fenced("sh", "graphparity check tiny:llama"),
        fenced("sh", "graphparity merge 1.json 2.json --json gate.json"),
        fenced("sh", "graphparity check big/model --mode graph"),
        fenced("sh", "graphparity check tiny:llama --mode graph --device xpu"),
        fenced("python", "from urllib.request import urlopen\nurlopen('http://127.0.0.1:1')"),
        fenced("python", "from graphparity import check\ncheck('tiny:llama', str(1))"),
        fenced("toml", '[[case]]\nmodel = "tiny:llama"\nmode = "sglang"'),
    ],
)
def test_an_example_that_reaches_outside_or_costs_much_is_only_read(text, follow, written):
    (example,) = follow(written(text))
    assert example.obstacle


def test_the_reference_page_is_what_the_code_gives():
    script = runpy.run_path(str(ROOT / "scripts" / "write_reference.py"))
    assert script["PAGE"].read_text() == script["reference"](), "run scripts/write_reference.py"


def test_every_kind_of_finding_is_on_the_reference_page():
    made = re.findall(
        r'(?:Finding|Clause|same_token|whole)\(\s*"([a-z -]+)"', text_under("harness", "compile_modes")
    )
    page = (ROOT / "docs" / "reference.md").read_text()
    assert len(made) > 20 and [kind for kind in made if f"`{kind}`" not in page] == []
