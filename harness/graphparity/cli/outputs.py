"""--json and --html, for the commands that have both."""

import argparse
from collections.abc import Callable
from typing import TypeVar

from graphparity.files import require_writable
from graphparity.reports.html.page import Page, write_page
from graphparity.reports.json_file import write_json

T = TypeVar("T")


def add_outputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", metavar="FILE", help="also write the whole result here")
    parser.add_argument("--html", metavar="FILE", help="also write a page to look at")


def require_outputs(arguments: argparse.Namespace) -> None:
    for path in filter(None, (arguments.json, arguments.html)):
        require_writable(path)


def write_outputs(arguments: argparse.Namespace, result: T, page: Callable[[T], Page]) -> None:
    if arguments.json:
        write_json(arguments.json, result)
    if arguments.html:
        write_page(arguments.html, page(result))
