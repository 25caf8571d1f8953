"""Mutates gpuemu's right Triton kernels, and checks each mutant on one ordinary input.

    python benchmarks/op_mutants.py [--work DIR] [--corpus PATH_OR_URL] [--each N]

A mutant counts as equivalent if it also passes on ragged and wide shapes, in both dtypes. Run it again to go
on where it stopped. It also times the check of each unchanged kernel, with exploring and without.
"""

import argparse
import ast
import json
import random
import statistics
import time
import warnings
from pathlib import Path

import torch
from op_outside_sets import CORPUS, corpus_sides, corpus_sources

from graphparity.ops import check_op

# For a kernel of so many inputs: an ordinary input's shapes, and then those that tell equivalent mutants.
SHAPES = {
    1: [[(4, 64)], [(3, 37)], [(2, 2500)]],
    2: [[(32, 16), (16, 64)], [(37, 5), (5, 70)]],
    3: [[(8, 16), (32, 16), (32, 16)], [(5, 24), (37, 24), (37, 24)], [(35, 8), (150, 8), (150, 8)]],
}


def edits(node):
    """Each wrong form of one node, with its kind."""
    text = ast.unparse(node)
    if isinstance(node, ast.Call):
        if any(word.arg == "mask" for word in node.keywords):
            kept = [word for word in node.keywords if word.arg not in ("mask", "other")]
            yield "mask", ast.Call(node.func, node.args, kept)
        if any(word.arg == "other" for word in node.keywords):
            kept = [word for word in node.keywords if word.arg != "other"]
            yield "mask", ast.Call(node.func, node.args, [*kept, ast.keyword("other", ast.Constant(1.0))])
        if text.endswith(".to(tl.float32)"):
            yield "cast", ast.parse(text.removesuffix("32)") + "16).to(tl.float32)", mode="eval").body
        if text.startswith("tl.program_id("):
            yield "bound", ast.parse(f"{text} * 0", mode="eval").body
        if text.startswith("range(") and len(node.args) == 3:  # the last, partial tile is dropped
            start, stop, step = map(ast.unparse, node.args)
            yield "bound", ast.parse(f"range({start}, {stop} - {stop} % {step}, {step})", mode="eval").body
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Lt):
        yield "comparison", ast.Compare(node.left, [ast.LtE()], node.comparators)
    if isinstance(node, ast.Name) and "stride" in node.id and isinstance(node.ctx, ast.Load):
        yield "stride", ast.parse(f"({text} + 15) // 16 * 16", mode="eval").body  # it assumes aligned rows


def mutants(source):
    kernels = [x for x in ast.walk(ast.parse(source)) if isinstance(x, ast.FunctionDef) and x.decorator_list]
    lines = source.encode().splitlines(keepends=True)
    for node in (node for kernel in kernels for line in kernel.body for node in ast.walk(line)):
        for kind, wrong in edits(node) if isinstance(node, ast.expr) else ():
            start = sum(map(len, lines[: node.lineno - 1])) + node.col_offset
            end = sum(map(len, lines[: node.end_lineno - 1])) + node.end_col_offset
            new = ast.unparse(wrong) if ast.unparse(node).startswith("range") else f"({ast.unparse(wrong)})"
            text = source.encode()[:start] + new.encode() + source.encode()[end:]
            yield f"{kind} at {node.lineno}:{node.col_offset} {new}", text.decode()


def checker(meta, source, module, work):
    (work / f"{module}.py").write_text(source)
    sides = corpus_sides(meta, module)

    def check(shapes, dtype=torch.float32, explore=False):
        torch.manual_seed(0)
        inputs = tuple(torch.randn(shape).to(dtype) for shape in shapes)
        return check_op(*sides, inputs, capture=False, device="cpu", gpu_compile=False, explore=explore)

    return check


def fate(check, ordinary, *others):
    if check(ordinary).findings:
        return "caught without exploring"
    if check(ordinary, explore=True).findings:
        return "caught by exploring"
    dtypes = torch.float32, torch.float16
    is_wrong = any(check(shapes, dtype).findings for dtype in dtypes for shapes in others)
    return "missed" if is_wrong else "equivalent"


def slowdown(check, ordinary):
    seconds = []
    for explore in (False, False, True):  # the first warms up
        started = time.process_time()
        check(ordinary, explore=explore).assert_ok()
        seconds.append(time.process_time() - started)
    return seconds[2] / seconds[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--work", type=Path, default=Path.home() / ".cache" / "graphparity-op-sets")
    parser.add_argument("--corpus", default=CORPUS)
    parser.add_argument("--each", type=int, default=6, help="mutants of each kernel, in a seeded order")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    log = options.work / "mutants.jsonl"
    done = dict(map(json.loads, log.read_text().splitlines())) if log.exists() else {}
    for meta, source in corpus_sources(options):
        if not (name := meta["name"]).endswith("_triton"):
            continue
        shapes, every = SHAPES[len(meta["input_names"])], list(mutants(source))
        random.Random(0).shuffle(every)
        for number, (words, text) in enumerate([("time", source), *every[: options.each]]):
            if (key := f"{name}: {words}") not in done:
                check = checker(meta, text, f"mutant_{name}_{number}", options.work)
                done[key] = fate(check, *shapes) if number else slowdown(check, shapes[0])
                with log.open("a") as file:
                    print(json.dumps([key, done[key]]), file=file)
    ratios = [value for value in done.values() if not isinstance(value, str)]
    fates = [value for value in done.values() if isinstance(value, str)]
    print(f"{len(ratios)} kernels:", {each: fates.count(each) for each in sorted(set(fates))})
    print(*(key for key, value in done.items() if value == "missed"), sep="\n")
    print(f"exploring takes {statistics.median(ratios):.1f} times as long, and {max(ratios):.1f} at most")


if __name__ == "__main__":
    main()
