"""How often check_op(fn, "compile") fails an ordinary torch function, and whether it would see a small error.

python benchmarks/op_false_alarms.py [--dtype D]... [--seeds N] [--gradients] [NAME...]
"""

import argparse
import sys
from pathlib import Path

import torch

from graphparity.ops import check_op

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from ordinary_ops import DTYPES, OPS, make_op

# Every float output is scaled by one plus this, in a candidate that is otherwise the reference.
ERRORS = {torch.float32: 1e-4, torch.bfloat16: 0.03, torch.float16: 0.004}


def scaled(function, error):
    def candidate(*inputs):
        output = function(*inputs)
        written = inputs if output is None else output if isinstance(output, tuple) else (output,)
        for tensor in filter(torch.is_floating_point, written):
            tensor.mul_(1 + error)
        return output

    return candidate


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(OPS))
    parser.add_argument("--dtype", action="append", type=lambda name: getattr(torch, name))
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--gradients", action="store_true", help="the inputs require gradients")
    options = parser.parse_args()
    failures = 0
    for dtype in options.dtype or DTYPES:
        checks, missed = [], []
        for name in options.names:
            for seed in range(options.seeds):
                function, inputs = make_op(name, dtype, seed)
                trained = tuple(x.clone().requires_grad_(options.gradients) for x in inputs)
                result = check_op(function, "compile", trained, name=name)
                checks += result.checks
                if not result.ok:
                    print(result, flush=True)
            if check_op(function, scaled(function, ERRORS[dtype]), inputs, capture=False).ok:
                missed.append(name)
        worst = max(checks, key=lambda check: check.tally.margin)
        failed = sum(not check.ok for check in checks)
        tied = [check.model for check in checks if check.tally.ties]
        print(
            f"{dtype}: {failed} of {len(checks)} checks fail; ties in: {', '.join(tied) or 'none'}; "
            f"the worst error is {worst.tally.margin:.0%} of its limit ({worst.model}); "
            f"an error of {ERRORS[dtype]:.2%} is missed in: {', '.join(missed) or 'none'}",
            flush=True,
        )
        failures += failed
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
