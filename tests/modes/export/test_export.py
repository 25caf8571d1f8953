import pytest
import torch

from graphparity import check
from graphparity_modes.export.exported import ExportedFunction
from graphparity_modes.export.part import Export
from graphparity_modes.inprocess.site import Site, StepTensors

SHORT = {"prompts": ["The tide goes out twice", "def f(x):"], "steps": 5}


def exported(function, tensors=None):
    site = Site(torch.device("cpu"), tensors=tensors)
    return Export().apply(function, site), site


def test_a_saved_prefill_and_a_saved_decode_share_one_cache():
    (found,) = check("tiny:llama,layers=1", "export+graph(sizes=[2])", **SHORT).checks
    assert found.ok, found.reasons
    assert (found.evidence["export"]["artifacts"], found.evidence["export"]["steps"]) == (2, 10)


def test_a_branch_that_export_freezes_is_a_mismatch():
    result = check(
        "tiny:llama,layers=1", 'export+patch("modes.export.export_doubles:other_path_when_exported")', **SHORT
    )
    assert result.verdict == "mismatch"


def test_a_model_that_cannot_be_exported_is_unverified():
    (found,) = check(
        "tiny:llama,layers=1", 'export+patch("modes.export.export_doubles:branch_on_a_value")', **SHORT
    ).checks
    assert found.verdict == "unverified" and "data-dependent" in found.reasons[0]


def test_what_runs_is_the_artifact_that_was_loaded_back(monkeypatch):
    def save_zeros(self, program, path):
        program.state_dict["weights.weight"] = torch.nn.Parameter(torch.zeros(2, 3))
        torch.export.save(program, path)

    monkeypatch.setattr(ExportedFunction, "save", save_zeros)
    function, _ = exported(torch.nn.Linear(3, 2, bias=False))
    assert not function(torch.ones(1, 3)).any()


def test_any_function_of_nested_arguments_is_exported_once_for_each_shape_and_scalar():
    function, site = exported(lambda pair, *, scale: {"sum": (pair[0] + 2 * pair[1]) * scale, "scale": scale})
    one, two = torch.ones(2), torch.full((2,), 2.0)
    assert function((one, one), scale=2)["sum"].tolist() == [6, 6]
    assert function((one, two), scale=2)["sum"].tolist() == [10, 10]
    assert function((two, one), scale=2)["sum"].tolist() == [8, 8]
    assert function((two, one), scale=3)["scale"] == 3
    assert site.counts(Export())["artifacts"] == 3


def test_artifacts_write_to_the_functions_own_state():
    state = [torch.zeros(1)]

    def add_up(values):
        return state[0].add_(values.sum()) * 1

    function, _ = exported(add_up, StepTensors(places=((state, 0),)))
    assert [function(torch.ones(size)).item() for size in (2, 3, 2)] == [2, 5, 7]
    assert state[0].item() == 7


@pytest.mark.slow
def test_recurrent_state_is_shared_between_artifacts():
    result = check("tiny:lfm2,layers=2", "export", **SHORT)
    assert result.ok, result


@pytest.mark.long
def test_aotinductor_passes():
    (found,) = check("tiny:llama,layers=1", "export(aot=True)", **SHORT).checks
    assert found.ok and found.evidence["export"]["runtime"] == "AOTInductor", found.reasons
