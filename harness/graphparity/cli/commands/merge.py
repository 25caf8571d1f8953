"""Join the results of `gate --shard` into one verdict, and fail if any shard is missing."""

import argparse

from graphparity.cli.gate_reports import add_report_flags, conclude, prepare_reports
from graphparity.gate.split import merge_shards


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shards", nargs="+", metavar="SHARD.json", help="each shard's --json, in any order")
    add_report_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    before = prepare_reports(arguments, reads=arguments.shards)
    result = merge_shards(arguments.shards)
    for row in result.rows:
        print(row)
    return conclude(result, before, arguments)
