"""The built-in rewards, how functions are named, and calling a user's own."""

import subprocess
import sys
import textwrap
from contextlib import closing

import numpy as np
import psutil
import pytest

from staticfire.config.errors import InputError, RewardError
from staticfire.config.flags import build_config
from staticfire.grading import builtin
from staticfire.grading.flags import Function, parse_functions, with_files
from staticfire.grading.grader import Grader
from staticfire.grading.rows import PromptRow
from staticfire.models.base import find_base
from staticfire.stages.train_grpo import Config
from tests.running import wait_for

ROWS = [PromptRow(f"rows.jsonl, line {n}", [1], f"q{n}", "7", {"n": n}) for n in (1, 2)]


@pytest.mark.parametrize(
    ("name", "answer", "reference", "right"),
    [
        ("exact", " Paris\n", "Paris", True),
        ("exact", "<think>Rome?</think>\nParis", "Paris", True),
        ("exact", "paris", "Paris", False),
        ("number", "So 3 + 4 = 7.", "He has 3 and gets 4.\n#### 7", True),
        ("number", "It costs $1,234.50", "1234.5", True),
        ("number", "#### 18\nThat took 2 steps", "18", True),
        ("number", r"\boxed{\frac{1}{2}} of 8", "0.5", True),
        ("number", "10-3", "-3", False),
        ("number", "It is −3.", "-3", True),
        ("number", "1, 2, 3", "3", True),
        ("number", "17", "7", False),
        ("number", "1/0", "1", False),
        ("number", "9" * 5000, "9", False),
        ("number", "none", "none", False),
        ("math", r"So $\boxed{\sqrt{8}}$", r"2\sqrt{2}", True),
        ("math", r"$\boxed{2}$", r"2\sqrt{2}", False),
        ("math", "The answer is 72.", "48 / 2 = 24\n#### 72", True),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_built_in_reward(name, answer, reference, right):
    assert getattr(builtin, name)(answer, reference) == right


@pytest.mark.parametrize("reference", ["3,5", "1.234,5", "1\xa0200", "Half of it.\n#### 3,5"])
def test_a_number_in_another_countrys_spelling_is_refused(reference):
    with pytest.raises(ValueError, match="one number or several"):
        builtin.require_markable("number", reference)
    builtin.require_markable("number", "1,234.5")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("number r.py:f=0.2", [("number", None, 1), ("f", "r.py", 0.2)]),
        ("r.py:f=-1, exact", [("f", "r.py", -1), ("exact", None, 1)]),
        (["my files/r.py:f", "math=2"], [("f", "my files/r.py", 1), ("math", None, 2)]),
        ("math/r.py:f", [("f", "math/r.py", 1)]),
        (r"C:\r.py:f", [("f", r"C:\r.py", 1)]),
    ],
)
def test_rewards_are_named_with_weights(value, expected):
    assert parse_functions(text := build_config(Config, {"reward": value}).reward) == expected
    assert parse_functions(with_files(text, str)) == expected


@pytest.mark.parametrize(
    ("value", "cause"),
    [("numbr", "Did you mean number"), ("r.py", "r.py:FUNCTION"), ("exact=0", "every weight"), (len, "by its file")],
)
def test_a_bad_name_is_refused(value, cause):
    with pytest.raises(InputError, match=cause):
        build_config(Config, {"reward": value})


@pytest.fixture
def mark(bases, tmp_path, workspace):
    vocabulary = find_base(str(bases()), workspace).vocabulary

    def call(code, names=("f",), rows=ROWS):
        (file := tmp_path / "r.py").write_text(textwrap.dedent(code))
        with closing(Grader([Function(name, str(file), at + 1) for at, name in enumerate(names)], 1)) as grader:
            return grader.mark(rows, [[*vocabulary.encode(text), 2] for text in ("a", "bb", "a", "ccc")], vocabulary)

    return call


def test_functions_written_for_trl_work_unchanged(mark, tmp_path):
    (tmp_path / "beside.py").write_text("SCALE = 10")
    code = """
        import asyncio, numpy, beside
        def plain(prompts, completions, completion_ids, n, trainer_state, log_metric, log_extra, **kwargs):
            print("noise")
            log_metric("rows", n[0])
            assert prompts == [f"q{n[0]}"] * 2 and trainer_state.global_step == 0 and completion_ids[0][-1] == 2
            return numpy.array([len(text) for text in completions])
        async def judge(n):
            await asyncio.sleep(0)
            return [beside.SCALE if each == 2 else None for each in n]
    """
    marks = mark(code, ("plain", "judge"))
    assert (marks.total_B.tolist(), marks.logged, np.isnan(marks.each_BF).sum()) == ([1, 2, 21, 23], {"rows": 1.5}, 2)
    chats = [PromptRow("", [1], [{"role": "user", "content": "q"}], None, {})] * 2
    marks = mark("def f(completions, **_): return [c[0]['content'] == 'a' for c in completions]", rows=chats)
    assert marks.total_B.tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("1 / 0", r'File "r.py", line 4, in f[\s\S]*ZeroDivisionError'),
        ("time.sleep(60)", "no answer in 1 s"),
        ("os._exit(3)", "ended with status 3"),
        ("return [0, float('nan')]", "returned nan for the completion 'ccc'"),
        ("return [0]", "1 number.s. for 2"),
        ("return 1.0", "not a list"),
        ("return kwargs['answer']", r"KeyError[\s\S]*the columns \['n'\]"),
    ],
)
def test_a_failure_names_the_row_and_the_cause(mark, body, cause):
    with pytest.raises(RewardError, match=rf"r.py:f failed on rows.jsonl, line 2:[\s\S]*{cause}"):
        mark(f"import os, time\ndef f(n, **kwargs):\n    if n[0] == 2:\n        {body}\n    return [0, 0]")


@pytest.mark.parametrize(("code", "cause"), [("import absent", "No module named"), ("def g(): 1", "It defines g")])
def test_a_file_that_does_not_load_says_why(mark, code, cause):
    with pytest.raises(RewardError, match=cause):
        mark(code)


def test_a_function_that_is_stuck_in_a_regular_expression_ends_with_its_killed_trainer(tmp_path):
    (tmp_path / "r.py").write_text(
        "import os, pathlib, re\n"
        f"pathlib.Path({str(tmp_path / 'pid')!r}).write_text(f'{{os.getpid()}}.')\n"
        "re.match('(a+)+b', 'a' * 99)\n"
    )
    code = "from staticfire.grading import flags, grader; grader.Grader([flags.Function('f', 'r.py')], 60).start()"
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, stderr=subprocess.DEVNULL) as trainer:
        wait_for(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text().endswith("."))
        worker = psutil.Process(int((tmp_path / "pid").read_text()[:-1]))
        trainer.kill()
    wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
