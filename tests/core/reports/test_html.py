import os
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import sync_playwright

from checking import patch, small_check
from graphparity import Result
from graphparity.cli.main import main
from graphparity.explain.explanation import Departure, Explanation
from graphparity.reports.page import explanation_page, result_page, write_page

MARKUP = '</script><img src=x onerror="document.title=1"><!--'
ARABIC = "البحر هادئ اليوم"


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, chromium_sandbox=os.geteuid() != 0)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page, and afterwards demands that it raised no error and asked for nothing but itself."""
    tab, errors, requests = browser.new_page(), [], []
    tab.on("pageerror", lambda error: errors.append(error))
    tab.on("console", lambda message: errors.append(message.text))
    tab.on("request", lambda request: requests.append(request.url))
    path = tmp_path / "page.html"

    def opened(page=None):
        if page:
            write_page(path, page)
        tab.goto(path.as_uri())
        return tab

    yield opened
    tab.close()
    assert (errors, set(requests)) == ([], {path.as_uri()})


@pytest.fixture(scope="module")
def result():
    return small_check(["graph", patch("late_decode_position")], prompts=["The sea", MARKUP, ARABIC])


def test_the_page_opens_on_the_first_difference_with_both_sides_tokens(show, result):
    tab = show(result_page(result))
    assert tab.locator("#matrix button").all_inner_texts() == ["✓ pass", "✕ mismatch"]
    assert "request 0 (row 0 of a batch of 3), decode step 3" in tab.inner_text("#step")
    assert tab.locator("#step caption").all_inner_texts() == ["Reference", "Candidate"]
    assert tab.locator(".map td.over").all_inner_texts() == ["✕"] * result.checks[1].tally.differing


def test_the_page_shows_a_finding_in_the_words_of_the_text_under_its_likely_cause(show, result):
    check = replace(result.checks[1], likely_cause=MARKUP)
    tab = show(result_page(Result((check,))))
    cause, *finding = (line.strip() for line in str(Result((check,))).splitlines()[1:5])
    assert tab.inner_text("#check").splitlines()[0] == cause
    assert tab.locator("#step > strong, #step > .mismatch").all_inner_texts() == finding
    label = tab.get_attribute(".map td[aria-selected=true]", "aria-label")
    assert finding[2].endswith(f"({label.partition(': ')[2]})")


def test_the_keyboard_reaches_every_check_and_step_and_prompts_stay_text(show, result):
    tab = show(result_page(result))
    for key in ("Tab", "Enter", "Tab", "Tab", "ArrowDown"):
        tab.keyboard.press(key)
    assert "evidence: graph" in tab.inner_text("#check pre")
    assert (tab.inner_text("#prompt"), tab.locator("img").count()) == (MARKUP, 0)
    tab.keyboard.press("ArrowDown")
    assert tab.inner_text("#prompt") == ARABIC
    assert tab.locator("#prompt").evaluate("node => getComputedStyle(node).direction") == "rtl"


def test_the_page_follows_the_reader_s_colour_scheme(show, result):
    tab, backgrounds = show(result_page(result)), []
    for scheme in ("light", "dark"):
        tab.emulate_media(color_scheme=scheme)
        backgrounds.append(tab.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert backgrounds == ["rgb(255, 255, 255)", "rgb(13, 17, 23)"]


def test_a_huge_workload_puts_only_one_window_of_steps_in_the_document(show, result):
    ratios = [(0.1,) * 200] * 4999 + [(0.1,) * 199 + (float("inf"),)]
    huge = replace(result.checks[1], steps=replace(result.checks[1].steps, ratios=tuple(ratios)))
    tab = show(result_page(Result((huge,))))
    assert "Request 4999, decode step 199: differs outright" in tab.inner_text("#step")
    assert tab.locator(".map td").count() <= 24 * 56


def test_an_explanation_shows_each_layer_against_the_noise_band(show, result):
    layers = (Departure("layers.0", 0.0, 1e-7, 1e-6), Departure("layers.1", 0.02, 1e-7, 1e-6))
    tab = show(explanation_page(Explanation(result.checks[1], module="layers.1", layers=layers)))
    assert tab.locator("#layers td:last-child").all_inner_texts() == ["within it", "out of the noise"]


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        (["check", "--mode", patch("raises"), "--steps=2", '--prompt-json=["a"]'], "kernel launch failed"),
        (["audit", "--mode=graph", "--only=attention-scale", "--steps=2", '--prompt-json=["a"]'], "1 of 1"),
        (["gate"], "The gate passes"),
    ],
)
def test_each_command_writes_a_page(show, tmp_path, monkeypatch, command, shown):
    monkeypatch.chdir(tmp_path)
    config = '[[case]]\nname = "a"\nmodel = "tiny:llama"\nmodes = ["graph"]\nprompts = ["a"]\n'
    (tmp_path / "graphparity.toml").write_text(config)
    main([*command, "-q", "--html", "page.html"])
    assert shown in show().inner_text("body")
