"""check_op on sets that others wrote. They are fetched into --work, where each finished check is kept too.

python benchmarks/op_outside_sets.py [--work DIR] [--corpus PATH_OR_URL] [--ops N] [liger] [corpus] [opinfo]

Run it again to go on where it stopped; delete a set's .jsonl file to start that one afresh.
The corpus's code is run, at the one commit named here.
"""

import argparse
import importlib
import json
import random
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from graphparity.ops import check_op

LIGER, EXPECTTEST = "liger-kernel==0.8.7", "expecttest==0.3.0"
CORPUS = "https://github.com/sarkar-dipankar/gpuemu-corpus"
CORPUS_COMMIT = "9f93e7f832f3d17feadd915a313d779c091f3b2d"
SHAPES_A_KERNEL = 4
MOST_ELEMENTS = 20_000  # of one input: the interpreter takes milliseconds a row


def install(requirement, work):
    folder = work / requirement.replace("==", "-")
    if not folder.is_dir():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*pip, "--target", folder, requirement], check=True)
    sys.path.append(str(folder))


def rms_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def rope(q, k, cos, sin):
    def turn(x):
        first, second = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

    return turn(q), turn(k)


def liger(options):
    install(LIGER, options.work)
    ops = importlib.import_module("liger_kernel.ops")
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        torch.manual_seed(0)

        def trained(*shape, dtype=dtype):
            return torch.randn(shape).to(dtype).requires_grad_()

        angles = torch.randn(1, 5, 8).repeat(1, 1, 2)
        kernels = {
            "RMSNorm": (
                rms_norm,
                lambda x, weight: ops.LigerRMSNormFunction.apply(x, weight, 1e-6),
                (trained(2, 5, 70), trained(70)),
            ),
            "GeGLU": (
                lambda a, b: F.gelu(a, approximate="tanh") * b,
                ops.LigerGELUMulFunction.apply,
                (trained(2, 5, 70), trained(2, 5, 70)),
            ),
            "SwiGLU": (
                lambda a, b: F.silu(a) * b,
                ops.LigerSiLUMulFunction.apply,
                (trained(2, 5, 70), trained(2, 5, 70)),
            ),
            "RoPE": (
                rope,
                ops.LigerRopeFunction.apply,
                (trained(2, 4, 5, 16), trained(2, 2, 5, 16), angles.cos().to(dtype), angles.sin().to(dtype)),
            ),
            "cross-entropy": (
                lambda logits, target: F.cross_entropy(logits, target),
                lambda logits, target: ops.LigerCrossEntropyFunction.apply(logits, target, None)[0],
                (trained(6, 300), torch.tensor([3, 299, -100, 0, 17, 17])),
            ),
        }
        plain, fused, inputs = kernels["cross-entropy"]
        kernels["cross-entropy on a copy"] = (
            plain,
            lambda x, target, fused=fused: fused(x.clone(), target),
            inputs,
        )
        for name, sides in kernels.items():
            # It leaves the gradient in its logits, and does not tell autograd (Liger-Kernel#1251).
            right = "mismatch" if name == "cross-entropy" else "pass"
            capture = "cross-entropy" not in name  # it counts its targets with .item()
            check = partial(check_op, *sides, gradients=True, capture=capture, device="cpu", name=name)
            yield f"{name} {dtype}", "all dtypes", right, check


def attention(q, k, v):
    return (q @ k.T / q.shape[-1] ** 0.5).softmax(-1) @ v


# The corpus's references are numpy programs behind a pipe. These are the same functions, by its folder names.
REFERENCES = {
    "attention": attention,
    "elu": F.elu,
    "gelu": partial(F.gelu, approximate="tanh"),
    "l2norm": lambda x: x / (x.square().sum(-1, keepdim=True) + 1e-12).sqrt(),
    "layernorm": lambda x: F.layer_norm(x, x.shape[-1:], eps=1e-5),
    "leaky_relu": partial(F.leaky_relu, negative_slope=0.01),
    "matmul": torch.matmul,
    "relu": F.relu,
    "rmsnorm": lambda x: x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt(),
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "softmax": lambda x: x.softmax(-1),
    "tanh": torch.tanh,
}


def corpus_sources(options):
    clone = options.work / "gpuemu-corpus"
    if not clone.is_dir():
        subprocess.run(["git", "clone", "--quiet", "--", options.corpus, clone], check=True)
    subprocess.run(["git", "-C", clone, "checkout", "--quiet", CORPUS_COMMIT], check=True)
    sys.path.append(str(options.work))
    for path in sorted(clone.glob("gpuemu_corpus/data/*/meta.json")):
        meta = json.loads(path.read_text())
        source = (path.parent / "kernel.py").read_text()
        yield meta, source.replace("torch.cuda.is_available()", "True").replace('"cuda"', '"cpu"')


def corpus(options):
    for meta, source in corpus_sources(options):
        (options.work / f"on_cpu_{meta['name']}.py").write_text(source)  # Triton reads a kernel's file
        for dtype in meta["dtypes"]:
            right = "mismatch" if "buggy" in meta["name"] else "pass"
            yield f"{meta['name']} {dtype}", dtype, right, partial(corpus_kernel, meta, getattr(torch, dtype))


def corpus_sides(meta, module):
    importlib.invalidate_caches()
    run = importlib.import_module(module).run
    function = REFERENCES[meta["reference"].partition("/")[0].removesuffix("_triton")]

    def reference(*tensors):
        return function(*(x.float() for x in tensors)).to(tensors[0].dtype)

    def candidate(*tensors):
        arrays = {name: x.numpy() for name, x in zip(meta["input_names"], tensors, strict=True)}
        return torch.from_numpy(np.array(run(arrays)))

    return reference, candidate


def corpus_kernel(meta, dtype):
    """The first check that fails, over shapes drawn from the kernel's own schema."""
    reference, candidate = corpus_sides(meta, f"on_cpu_{meta['name']}")
    schema, draw, tried = meta["op_schema"], random.Random(0), 0
    torch.manual_seed(0)
    while tried < SHAPES_A_KERNEL:
        sizes = {dim["name"]: draw.choice(dim["candidates"]) for dim in schema["dims"]}
        shapes = [[sizes[dim] for dim in one["dims"]] for one in schema["inputs"]]
        if max(map(np.prod, shapes)) > MOST_ELEMENTS or (len(shapes) == 1 and np.prod(shapes[0][:-1]) > 64):
            continue
        tried += 1
        inputs = tuple(torch.randn(shape).to(dtype) for shape in shapes)
        # Its launchers go through numpy, which no graph can hold.
        result = check_op(reference, candidate, inputs, capture=False, device="cpu", name=meta["name"])
        if not result.ok:
            break
    return result


def opinfo(options):
    """Ops in a seeded order, each on its largest sample, with gradients where it has them."""
    install(EXPECTTEST, options.work)
    from torch.testing._internal import common_methods_invocations as database

    # Dynamo cannot trace the wrapper that seeds a random op. Without it, distributions are compared.
    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    ops = [
        op for op in database.op_db if torch.float32 in op.supported_dtypes("cpu") and "empty" not in op.name
    ]
    ops.sort(key=lambda op: op.full_name)
    random.Random(0).shuffle(ops)
    for op in ops[: options.ops]:
        yield op.full_name, "float32", "pass", partial(opinfo_sample, op)


def opinfo_sample(op):
    def function(*args, **kwargs):
        return op.op(*args, **kwargs)

    def size(sample):
        values = (sample.input, *sample.args, *sample.kwargs.values())
        count = sum(x.numel() for x in values if isinstance(x, torch.Tensor))
        return count, sum(x for x in values if type(x) is int)  # a factory's sizes

    torch.manual_seed(0)
    sample = max(op.sample_inputs("cpu", torch.float32, requires_grad=op.supports_autograd), key=size)
    draws = "wrapper_set_seed" in getattr(getattr(op.op, "__code__", None), "co_names", ())
    options = {"random": True, "calls": 1024} if draws else {}
    inputs = (sample.input, *sample.args)
    return check_op(function, "compile", inputs, sample.kwargs, name=op.full_name, **options)


SETS = {"liger": liger, "corpus": corpus, "opinfo": opinfo}


def run_set(name, options):
    log = options.work / f"{name}.jsonl"
    lines = log.read_text().splitlines(keepends=True) if log.exists() else []
    lines = [line for line in lines if line.endswith("\n")]  # a stopped run may leave half of one
    log.write_text("".join(lines))
    done = {row["name"]: row for row in map(json.loads, lines)}
    rows = []
    for label, group, right, check in SETS[name](options):
        if label not in done:
            result = check()
            has_gradients = "gradients" in result.checks[0].evidence
            done[label] = {"name": label, "group": group, "right": right, "verdict": result.verdict.value}
            done[label] |= {"gradients": has_gradients, "report": str(result)}
            with log.open("a") as file:
                print(json.dumps(done[label]), file=file)
        rows.append(row := done[label])
        if row["verdict"] != right:
            print(f"expected {right}: {row['report']}", flush=True)
    for group, right in sorted({(row["group"], row["right"]) for row in rows}):
        verdicts = [row["verdict"] for row in rows if (row["group"], row["right"]) == (group, right)]
        counts = ", ".join(f"{verdicts.count(one)} {one}" for one in sorted(set(verdicts)))
        print(f"{name}, {group}: of {len(verdicts)} that should be a {right}: {counts}")
    print(f"{name}: {sum(row['gradients'] for row in rows)} had their gradients compared", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sets", nargs="*", default=list(SETS), help=", ".join(SETS))
    parser.add_argument("--work", type=Path, default=Path.home() / ".cache" / "graphparity-op-sets")
    parser.add_argument("--corpus", default=CORPUS)
    parser.add_argument("--ops", type=int, default=150)
    options = parser.parse_args()
    if unknown := set(options.sets) - SETS.keys():
        parser.error(f"there is no set {unknown.pop()}; choose from {', '.join(SETS)}")
    options.work.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    for name in options.sets:
        run_set(name, options)


if __name__ == "__main__":
    main()
