import numpy as np
import pytest

from graphparity.base.dotted import Named
from graphparity.base.workload import Batch, Request, Workload
from graphparity.checks.api import make_case
from graphparity.mode import Mode
from graphparity.runner import RunSpec
from graphparity.trace import Guide
from graphparity.workers.worker import Worker

STEPS = 100


def score(model, positions_at_once):
    """In a worker. The probes' values, the decoder's calls, and the most positions that the head saw."""
    from graphparity_modes.oracle import passes
    from graphparity_modes.oracle.runner import OracleRunner

    passes._POSITIONS_AT_ONCE = positions_at_once
    runner = OracleRunner(RunSpec(make_case(model, "graph"), Mode()))
    embedded, widths = [], []
    runner.model.get_input_embeddings().register_forward_hook(lambda *call: embedded.append(1))
    runner.model.get_output_embeddings().register_forward_hook(lambda *call: widths.append(call[2].shape[1]))
    guide = Guide(np.array([0, STEPS]), np.arange(STEPS), np.arange(STEPS * 2).reshape(STEPS, 2))
    trace = runner.run(Workload((Batch((Request((5, 9, 2), STEPS),)),)), guide)
    return trace.probe_logprobs, len(embedded) - 1, max(widths)  # less the call that tries logits_to_keep


@pytest.mark.parametrize("model", ["tiny:gemma2", "tiny:opt"])
def test_the_oracle_reads_a_long_request_in_one_pass_and_never_holds_all_its_logits(model):
    def run(positions_at_once):
        with Worker("the oracle", timeout=120) as worker:
            return worker.call(Named("modes.oracle.test_oracle:score"), model, positions_at_once)

    (whole, _, all_positions), (pieces, passes, widest) = run(STEPS), run(32)
    assert (all_positions, passes, widest) == (STEPS, 1, 32)
    np.testing.assert_allclose(pieces, whole, atol=1e-12)


def test_a_model_that_cannot_be_asked_for_chosen_positions_is_scored_all_the_same():
    def run(model):
        with Worker("the oracle", timeout=120) as worker:
            return worker.call(Named("modes.oracle.test_oracle:score"), f"user_code:{model}", 32)[0]

    np.testing.assert_allclose(run("llama_that_only_counts_logits"), run("llama"), atol=1e-12)
