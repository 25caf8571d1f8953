import pytest
import transformers

from checking import reasons, small_check
from graphparity import check_invariance
from graphparity.base.serving import Event

pytestmark = pytest.mark.skipif(
    not hasattr(getattr(transformers, "ContinuousBatchingConfig", None), "page_size"),
    reason="this transformers batches in another way",
)


def test_its_own_scheduler_cuts_hits_and_preempts_and_passes():
    result = small_check("generate_batch(num_blocks=12)", prompts=None, steps=None, effort="quick")
    events = result.assert_ok().checks[0].evidence["generate_batch"]["events"]
    assert {Event.LATER_CHUNK, Event.HIT, Event.PREEMPTED_IN_DECODE} <= set(events)


def test_a_fault_in_its_paged_cache_is_a_mismatch():
    assert small_check("generate_batch", "modes.engines.generate_faults:pages_badly").verdict == "mismatch"


def test_a_recurrent_model_is_refused_in_one_line():
    assert "keeps no recurrent state" in reasons(small_check("generate_batch", "tiny:lfm2"))


def test_every_relation_of_invariance_happens_in_it():
    assert len(check_invariance("tiny:llama", "generate_batch", effort="quick").assert_ok().checks) == 4
