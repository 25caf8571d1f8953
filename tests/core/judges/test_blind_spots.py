from checking import patch, small_check

MODE = "graph(sizes=[4])"


def last_line(result):
    return repr(result).splitlines()[-1].strip()


def test_a_pass_ends_with_what_it_cannot_see_and_the_flags_that_would_try_it():
    line = last_line(small_check(MODE).assert_ok())
    assert line.startswith("cannot see: shapes that these prompts lack (drop --prompt-json)")
    assert all(words in line for words in ("--dtype bfloat16", "add +serve", "--update-weights"))


def test_a_twin_that_did_not_run_comes_first():
    line = last_line(small_check(MODE, dtype="bfloat16", twin=False).assert_ok())
    assert line.startswith("cannot see: small faults in logic")
    assert "drop --no-twin" in line


def test_neither_a_half_precision_check_nor_its_twin_asks_for_half_precision():
    assert "--dtype" not in repr(small_check(MODE, dtype="bfloat16").assert_ok())


def test_a_mismatch_ends_with_its_rerun_command_instead():
    assert "cannot see" not in repr(small_check(patch("attention_scale")))
