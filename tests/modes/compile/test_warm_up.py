import os

import pytest

from graphparity.base.dotted import Named
from graphparity.workers.worker import Worker


def fail_during_a_warm_up(log, compiled_before):
    """In a worker. Who had done which work by the time that each of two calls' errors came out."""
    import time

    from graphparity_modes.compile.ahead import WarmUp
    from graphparity_modes.machine import private

    def work(name):
        time.sleep(0.5)
        with log.open("a") as lines:
            print(name, "here" if os.getpid() == worker else "in a fork", file=lines)

    private.has_compiled_before = lambda: compiled_before
    private.ready_cpp_compiler = lambda: work("readied")
    private.machine_survey = lambda: lambda: work("surveyed")
    worker, warm_up, seen = os.getpid(), WarmUp(wanted=True), []
    for _ in range(2):
        with pytest.raises(ZeroDivisionError), warm_up.around_call():
            raise ZeroDivisionError
        seen.append(log.read_text())
    return seen


def survey_twice():
    """In a worker. The modules that the survey imports, and the programs that Inductor starts after it."""
    import sys

    from torch._inductor import cpu_vec_isa

    from graphparity_modes.machine import private

    survey, modules, programs = private.machine_survey(), set(sys.modules), []
    survey()
    imported = sorted(set(sys.modules) - modules)
    sys.addaudithook(lambda event, arguments: event == "subprocess.Popen" and programs.append(arguments[1]))
    cpu_vec_isa.pick_vec_isa()
    return imported, programs


@pytest.mark.parametrize(("warm", "done"), [(False, "readied in a fork\n"), (True, "surveyed here\n")])
def test_a_warm_up_is_made_once_and_never_cut_short(tmp_path, warm, done):
    with Worker("the candidate", timeout=60) as worker:
        seen = worker.call(Named("modes.compile.test_warm_up:fail_during_a_warm_up"), tmp_path / "log", warm)
    assert seen == [done, done]


def test_the_survey_imports_nothing_beside_dynamo_and_inductor_does_not_repeat_it():
    with Worker("the candidate", timeout=300) as worker:
        assert worker.call(Named("modes.compile.test_warm_up:survey_twice")) == ([], [])
