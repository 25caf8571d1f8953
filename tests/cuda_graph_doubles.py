"""Back ends that call a CUDA graph's methods when Inductor would, so that a CPU can test the counting."""

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd


class Graph:
    """Stands in for torch.cuda.CUDAGraph."""

    def capture_end(self):
        pass

    def replay(self):
        pass


def trees(graph_module, inputs, mode=None, options=None, frozen=False, records=lambda sizes: True):
    """For each set of sizes: warm up, record, then replay into the recording's own outputs."""
    recordings = {}

    def run(*arguments):
        sizes = tuple(size for size in arguments if isinstance(size, int))
        outputs = graph_module(*arguments)
        if sizes not in recordings or not records(sizes):
            recordings[sizes] = None
            return outputs
        if recordings[sizes] is None:
            recordings[sizes] = outputs
            Graph().capture_end()
        Graph().replay()
        return recordings[sizes] if frozen else list(map(torch.Tensor.copy_, recordings[sizes], outputs))

    return run


def freezing(graph_module, inputs, mode=None):
    return trees(graph_module, inputs, frozen=True)


def skipping(graph_module, inputs, mode=None, options=None):
    return trees(graph_module, inputs, records=lambda sizes: False)


def skipping_weights(graph_module, inputs, mode=None):
    reads_weights = any(isinstance(tensor, torch.nn.Parameter) for tensor in inputs)
    return trees(graph_module, inputs, records=lambda sizes: not reads_weights)


def static_writes_only(graph_module, inputs):
    """Refuses what makes Inductor skip a CUDA graph: a write to an input that may move."""

    def compiler(graph, inputs):
        facts = torch._guards.TracingContext.get().fw_metadata
        written = {place for place, one in enumerate(facts.input_info) if one.mutates_data}
        assert written and written <= set(facts.static_input_indices)
        return make_boxed_func(graph)

    return aot_autograd(fw_compiler=compiler, keep_inference_input_mutations=True)(graph_module, inputs)
