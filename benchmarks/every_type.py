"""Every causal-LM type of transformers, built small, under `graph`, or else under AOTAutograd.

    python benchmarks/every_type.py --log types.jsonl [TYPE...]

A type that is in the log is not run again, unless it is named.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

from architectures import ONE_BATCH
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as TYPES

from graphparity import UsageError, check

MODES = ("graph(sizes=[4])", 'compile(backend="aot_eager")')


def outcome(name: str) -> dict[str, str]:
    for mode in MODES:
        try:
            (found,) = check(f"tiny:{name}", mode, **ONE_BATCH).checks
        except UsageError as error:
            return {"verdict": "refused", "cause": str(error)}
        if found.ok:
            return {"verdict": "pass", "cause": mode}
        if found.findings:
            return {"verdict": "mismatch", "cause": f"{mode}: {found.findings[0].message}"}
    return {"verdict": str(found.verdict), "cause": found.reasons[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--log", type=Path, default=Path("every_type.jsonl"))
    arguments = parser.parse_args()
    arguments.log.touch()
    done = {line["type"]: line for line in map(json.loads, arguments.log.read_text().splitlines())}
    for name in arguments.types or [name for name in TYPES if name not in done]:
        done[name] = {"type": name, **outcome(name)}
        with arguments.log.open("a") as log:
            print(json.dumps(done[name]), file=log)
    groups = defaultdict(list)
    for name, line in done.items():
        groups[line["verdict"], line["cause"]].append(name)
    for (verdict, cause), names in sorted(groups.items()):
        print(f"{len(names)} of {len(done)} {verdict}: {cause}\n    {', '.join(names)}")


if __name__ == "__main__":
    main()
