"""Python in the manual, held against the real interface without being run."""

import ast
import builtins
import dataclasses
import inspect
import symtable
from importlib import import_module

import graphparity
import graphparity.ops
from graphparity.base import registry
from graphparity.base.dotted import resolve
from graphparity.case import OPTIONS as SCORER_OPTIONS
from graphparity.case import Case
from graphparity.checks.api import make_case
from graphparity.ops.api import OpOptions, function_mode
from graphparity.pytest_plugin.fixture import Parity
from graphparity.results.result import Result
from manual.pages import source_words

UNKNOWN = object()  # a value that only running the block would give

_PUBLIC = {name: home for home in (graphparity, graphparity.ops) for name in home.__all__}
_CHECKS = ("check", "run", "golden", "check_workload")
_OP_CHECKS = ("check_op", "assert_op", "golden_op")
_CASE_OPTIONS = {field.name for field in dataclasses.fields(Case)}
_OP_OPTIONS = {"replay_inputs", *(field.name for field in dataclasses.fields(OpOptions))}


def undefined_names(source):
    """A block that has any is a fragment, which cannot run."""
    top = symtable.symtable(source, "example", "exec")
    bound = {s.get_name() for s in top.get_symbols() if s.is_assigned() or s.is_imported()}
    tables, used = [top], set()
    for table in tables:  # it grows
        tables += table.get_children()
        used |= {s.get_name() for s in table.get_symbols() if s.is_referenced() and s.is_global()}
    return used - bound - set(vars(builtins))


def imported_modules(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def validate(source):
    """Returns what the block would check: a Case for each model, a Mode for each op, or UNKNOWN."""
    tree, undefined = ast.parse(source), undefined_names(source)
    nodes = list(ast.walk(tree))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    values = {name: getattr(graphparity, name) for name in ("LLMTestCase", "SHORT_PROMPTS", "LONG_PROMPTS")}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("graphparity"):
            for alias in node.names:
                getattr(import_module(node.module), alias.name)
        elif isinstance(node, ast.Assign) and (value := _value(node.value, values)) is not UNKNOWN:
            values[ast.unparse(node.targets[0])] = value
    checked = []
    for node in nodes:
        if isinstance(node, ast.Attribute):
            _validate_attribute(node)
        elif isinstance(node, ast.Call) and (name := ast.unparse(node.func)) not in own:
            assert name not in undefined - source_words(), f"there is no function {name}"
            checked += _validate_call(name, node, values)
    return checked


def _validate_attribute(node):
    owner = ast.unparse(node.value.func if isinstance(node.value, ast.Call) else node.value)
    if isinstance(node.value, ast.Call) and owner.rpartition(".")[2] in (*_CHECKS, *_OP_CHECKS):
        assert node.attr in (*dir(Result), "checks"), f"a result has no {node.attr}"
    elif owner == "graphparity":
        assert hasattr(graphparity, node.attr), f"graphparity has no {node.attr}"


def _validate_call(name, call, values):
    args = [_value(node, values) for node in call.args]
    kwargs = {word.arg: _value(word.value, values) for word in call.keywords if word.arg}
    owner, _, short = name.rpartition(".")
    if name == "pytest.mark.parity":
        return _marked(args, kwargs)
    if "parity" in (name, owner):
        short = short if owner else "check"
        function, args = getattr(Parity, short), [None, *args]
    elif owner in ("", "graphparity") and short in _PUBLIC:
        function = getattr(_PUBLIC[short], short)
    else:
        return []
    signature = inspect.signature(function)
    given = signature.bind_partial(*args, **kwargs).arguments
    options = given.get("options") or given.get("given") or {}
    if short in _CHECKS:
        if owner == "parity" and not given.keys() & {"model", "mode"}:  # they come from the marker
            _require_known(options, _CASE_OPTIONS)
            return []
        return [_case(given.get("model", UNKNOWN), given.get("mode", registry.DEFAULT_MODE), options)]
    if short in _OP_CHECKS:
        _require_known(options, _OP_OPTIONS)
        modes = [function_mode(mode)] if isinstance(mode := given.get("candidate"), str) else []
        return modes + [UNKNOWN] * (options.get("device", "cpu") != "cpu")
    if short == "compare_scorers":
        _require_known(options, SCORER_OPTIONS)
        return [_case(given.get("model", UNKNOWN), "ngram", options)]
    if short == "compare_logprobs":
        if (runner_kwargs := given.get("runner_kwargs", UNKNOWN)) is UNKNOWN:
            return [UNKNOWN]
        translate = resolve(registry.KWARGS_TRANSLATORS[given.get("engine", registry.IN_PROCESS_ENGINE)])
        return [Case.build(**translate(dict(runner_kwargs)))]
    return []


def _marked(args, kwargs):
    def listed(*keys):
        found = [kwargs.pop(key) for key in keys if key in kwargs]
        return [item for value in found for item in (value if isinstance(value, list) else [value])]

    models, modes = args + listed("model", "models", "case", "cases"), listed("mode", "modes")
    dtypes = listed("dtype", "dtypes")
    return [
        _case(model, mode, {**kwargs, "dtype": dtype})
        for model in models or [UNKNOWN]
        for mode in modes or [registry.DEFAULT_MODE]
        for dtype in dtypes or [None]
    ]


def _case(model, mode, options):
    _require_known(options, _CASE_OPTIONS)
    if mode is UNKNOWN:
        return UNKNOWN
    known = {key: value for key, value in options.items() if value is not UNKNOWN}
    if options.get("prompts") is UNKNOWN:
        known.pop("golden_answers", None)
    case = make_case("a model" if model is UNKNOWN else model, mode, **known)
    return UNKNOWN if any(value is UNKNOWN for value in options.values()) else case


def _require_known(options, known):
    assert not (strays := options.keys() - set(known)), f"there is no option {strays}"


def _value(node, values):
    """Literals, names bound to them, and test cases. Nothing else is ever called."""
    calls = (ast.unparse(inner.func) for inner in ast.walk(node) if isinstance(inner, ast.Call))
    if any(name != "LLMTestCase" for name in calls):
        return UNKNOWN
    try:
        value = eval(ast.unparse(node), {"__builtins__": {}, **values})
    except (NameError, SyntaxError):  # the second for *args
        return UNKNOWN
    return UNKNOWN if value is ... else value
