from pathlib import Path

import pytest

from adopted_project import case, configure
from chat_models import TEMPLATE, WORDS

CHAT = '[[{ role = "user", content = "hello" }]]'


@pytest.fixture
def recorded(graphparity):
    def record(prompts):
        table = case(model="changing_tokenizer:model", prompts=None, steps=1, effort="quick", atol=0.001)
        configure(table + (f"prompts = {prompts}" if prompts else ""))
        assert graphparity("golden", "update").code == 0

    return record


def test_a_changed_tokenizer_makes_a_file_of_texts_stale_until_it_is_updated(graphparity, recorded):
    recorded('[[1, 2], "be brief there"]')
    Path("words").write_text(" ".join([*WORDS[:-2], "there", "hello"]))
    ran = graphparity("golden", "check")
    assert (ran.code, ran.out.split()[0]) == (3, "STALE")
    assert "the tokenizer changed: prompt 2 has other token ids, from its token 4 on" in ran.out
    assert "run `graphparity golden update small`" in ran.out
    assert graphparity("golden", "update").out.split()[0] == "UPDATED"


@pytest.mark.parametrize(("prompts", "outcome"), [(None, "STALE"), ("[[1, 2]]", "MATCHES")])
def test_a_built_workload_depends_on_the_tokenizer_and_token_ids_do_not(
    graphparity, recorded, prompts, outcome
):
    recorded(prompts)
    Path("words").write_text(" ".join([*WORDS, "ferry"]))
    assert graphparity("golden", "check").out.split()[0] == outcome


def test_a_changed_chat_template_is_stale(graphparity, recorded):
    recorded(CHAT)
    Path("template").write_text(f"{TEMPLATE} be brief")
    ran = graphparity("golden", "check")
    assert (ran.code, "the chat template or the tokenizer changed: prompt 1" in ran.out) == (3, True)


def test_the_date_in_a_template_may_change_and_nothing_beside_it(graphparity, recorded):
    Path("template").write_text(f"system tools {TEMPLATE}")  # as the next one was on the day of the recording
    recorded(CHAT)
    dated = "system {{ 'be' if strftime_now('%Y') < '2000' else 'brief' }} " + TEMPLATE
    for template, outcome in ((dated, "MATCHES"), (f"be {dated}", "STALE"), (f"{dated} be", "STALE")):
        Path("template").write_text(template)
        ran = graphparity("golden", "check")
        assert ran.out.split()[0] == outcome, ran.out
