import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import sidebranch
from sidebranch import InputError
from sidebranch.rewards.maths import checker
from sidebranch.verl import compute_score
from testing.waiting import wait_until

TOWER = r"\boxed{9^{9^{9^{9}}}}"
# Each has a response, the gold, and the score.
CASES = [
    (r"Half remain, so the share is $\boxed{\dfrac12}$.", "0.5", 1),
    (r"So we get \boxed{\sqrt{8}}.", r"2\sqrt{2}", 1),
    ("She has 1,250 left. The answer is 1,250.", "She spends 3*50=150.\n#### 1250", 1),
    (r"\boxed{(1, 3)}", "[1, 3]", 0),
    (r"It is \boxed{41} or \boxed{42}.", "42", 0),
    (r"\boxed{2} and \boxed{1}", "1, 2", 1),
    (r"\boxed{41}" + " That was a slip, and so we start from the beginning once more. " * 2 + r"\boxed{42}", 42, 1),
    (r"\boxed{42}, and then \boxed{4", "42", 0),
    (r"\boxed{\left\{1, 2\right\}}", r"\{2,1\}", 1),
    (r"\boxed{\foo{ 42 }^}", "42", 0),
    (r"<answer>2\sqrt{2}</answer>", "2", 0),
    (r"<answer>2\sqrt{2}</answer>", r"$\sqrt{8}$", 1),
    (r"The answer is $\frac{3}{4}$.", r"So it is \boxed{0.75}.", 1),
    ("#### Step 1\nWe add 3.\n#### 7", 7, 1),
    ("The answer is 42", "42 apples", 1),
    ("**42**.", "042", 1),
    (r"\boxed{0.00001}", 1e-05, 1),
    (r"\boxed{1}", "abc + 1", 0),
    (r"\boxed{18}", "$18", 1),
    (r"\boxed{\text{Evelyn}}", "Evelyn", 1),
    (r"\boxed{5}", "3 and 5", 0),
    (r"<think>\boxed{42}</think>I do not know.", "42", 0),
    (r"<think>So \boxed{42}", "42", 0),
    (r"\boxed{3}", ["2", "nobody can know", "3"], 1),
    ("", "0", 0),
    (r"\boxed{50\%}", "0.5", 1),
    (r"\boxed{50\%}", "50%", 1),
    (r"So x = \boxed{6}, so the total is \boxed{42}", "42", 1),
    (r"\boxed{42}. I have put the answer within \boxed{}.", "42", 1),
    (r"$x = \boxed{41}$ or $x = \boxed{42}$", "42", 0),
    (r"\boxed{1.6e-19}", "1.6e-19", 1),
    (r"\boxed{1.6\times10^{-19}}", "1.6e-19", 1),
    (r"\boxed{3.2\times10^{-19}}", "1.6e-19", 0),
    *((text, "18", 1) for text in ("So 18", "A: 18", "€18", "= 18")),
    ("6\n42", "48", 0),
    (r"\boxed{12}", r"12\pi square units", 0),
    (r"\boxed{12\pi}", r"12\pi square units", 1),
    (r"\boxed{5}", "5 million", 0),
    (r"\boxed{\text{no solution}}", "no solution", 1),
    (r"\boxed{10\,002}", "10002", 1),
    (r"\boxed{seat}", "east", 0),
    (r"\boxed{0.0}", "0", 1),
]


@pytest.fixture(scope="module")
def reward():
    return sidebranch.load({"kind": "math"})


def workers(parent=None):
    children = psutil.Process(parent).children()
    return {each for each in children if each.status() != "zombie" and "worker.py" in " ".join(each.cmdline())}


@pytest.mark.parametrize(("response", "gold", "expected"), CASES)
def test_an_answer_is_marked_as_a_teacher_would(response, gold, expected, reward):
    assert reward.score("?", [response], columns={"answer": [gold]}).tolist() == [expected]


def test_it_works_from_threads_a_server_and_verl(reward, serve):
    responses, golds, expected = map(list, zip(*CASES, strict=True))
    reward.clear_cache()
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda r, gold: reward(["?"], [r], answer=[gold])[0], responses, golds)) == expected
    remote = sidebranch.load(serve(reward).url)
    assert remote(["?"] * (len(golds) + 1), [*responses, "1"], answer=[*golds, "nobody can know"]) == [*expected, None]
    assert compute_score("gsm8k", r"\boxed{\frac12}", "0.5", model={"kind": "math"}) == {
        "score": 1,
        "unscored": 0,
        "unchecked": 0,
    }


@pytest.mark.parametrize("gold", ["nobody can know", r"\frac{1}"])
def test_a_gold_that_cannot_be_parsed_is_an_error_or_none(gold, reward):
    with pytest.raises(InputError, match="response 1: its column 'answer' cannot be parsed"):
        reward.score("?", ["1", "1"], columns={"answer": ["1", gold]})
    assert reward(["?"] * 2, ["1", "1"], answer=["1", gold]) == [1, None]


def test_a_sum_is_none_only_if_every_part_is():
    rows = {"prompts": ["?"], "completions": ["<think>a</think>1"], "answer": ["nobody can know"]}
    assert sidebranch.load({"kind": "sum", "part": {"a": {"kind": "math"}}})(**rows) == [None]
    assert sidebranch.load({"kind": "sum", "part": {"a": {"kind": "math"}, "b": {"kind": "reasoning"}}})(**rows) == [1]


def test_an_answer_that_never_ends_is_checked_once_and_harms_no_other(monkeypatch):
    monkeypatch.setattr(checker, "SECONDS", 1)
    asked, ask, before = [], checker._Worker.ask, workers()
    monkeypatch.setattr(checker._Worker, "ask", lambda self, line: asked.append(line) or ask(self, line))
    reward, responses = sidebranch.load({"kind": "math"}), [f"So {TOWER}", r"\boxed{42}", f"Thus {TOWER}.", "42", "41"]
    for _ in range(2):
        with pytest.warns(UserWarning, match="2 of 5 answers took over"):
            assert reward.score("?", responses, columns={"answer": [42] * 5}).tolist() == [0, 1, 0, 1, 0]
    assert len(asked) == 4  # The three distinct answers, and the gold alone.
    del reward
    gc.collect()
    wait_until(lambda: workers() <= before)


def test_memory_is_bounded():
    [worker] = [checker._Worker()]
    assert psutil.Process(worker.process.pid).rlimit(psutil.RLIMIT_DATA) == (1 << 30, 1 << 30)
    assert worker.ask(b'["1", "%s"]\n' % (b"(" * 5000 + b"1" + b"+1)" * 5000)) in (b"null\n", b'["1", false, []]\n')


def test_a_busy_worker_dies_with_its_parent():
    program = (
        "from sidebranch.rewards.maths import checker; checker.SECONDS = 600; c = checker.Checker();"
        f"c.compare([('1', '1')]); print(flush=True); c.compare([('42', {TOWER!r})])"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        wait_until(lambda: any(each.status() == "running" for each in workers(parent.pid)))
        found = workers(parent.pid)
        parent.kill()
    wait_until(lambda: all(not each.is_running() or each.status() == "zombie" for each in found))


def test_no_text_is_run_as_code(reward, tmp_path):
    code = f"open({str(tmp_path / 'made')!r},'w')"
    forms = [
        "%s",
        r"\boxed{%s}",
        r"\boxed{\text{%s}}",
        r"$\sum_{n=1}^\infty \text{%s}/n^2$",
        r"\boxed{\{\text{%s},1\}}",
    ]
    assert not reward.score("?", [form % code for form in forms], columns={"answer": [7] * len(forms)}).any()
    # Should a later Math-Verify pass a text on, SymPy must refuse it, and Python must refuse its effects.
    program = (
        "import runpy, sys, sympy, pytest; runpy.run_path(sys.argv[1])['confine'](1 << 30);"
        "assert sympy.sympify('1/2') * 2 == 1; pytest.raises(ValueError, sympy.sympify, 'print(1)');"
        "pytest.raises(PermissionError, eval, sys.argv[2]); pytest.raises(PermissionError, __import__('os').system, '')"
    )
    subprocess.run(
        [sys.executable, "-B", "-c", program, checker.__file__.replace("checker", "worker"), code], check=True
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_has_workers_of_its_own(reward):
    assert reward(["?"], ["11"], answer=[11]) == [1]
    if not (child := os.fork()):
        os._exit(int(reward(["?"], ["12"], answer=[12]) != [1]))
    assert reward(["?"], ["13"], answer=[14]) == [0]
    assert os.waitpid(child, 0)[1] == 0


def test_a_missing_or_broken_package_is_named(monkeypatch, tmp_path):
    (tmp_path / "math_verify.py").write_text("raise ImportError('the wrong antlr4')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(sidebranch.ModelError, match="did not start: ImportError: the wrong antlr4"):
        sidebranch.load({"kind": "math"})(["?"], ["1"], answer=[1])
    monkeypatch.setattr(checker, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"needs math-verify; .* pip install '\.\[math\]'"):
        sidebranch.load({"kind": "math"})


def test_an_answer_is_checked_again_if_its_worker_is_killed(monkeypatch):
    kills, ask = [True] * 2, checker._Worker.ask

    def ask_or_die(worker, line):
        if kills and kills.pop():
            worker.process.kill()
            worker.process.wait()
        return ask(worker, line)

    monkeypatch.setattr(checker._Worker, "ask", ask_or_die)
    reward = sidebranch.load({"kind": "math"})
    assert (reward(["?"], ["1/2"], answer=[0.5]), kills) == ([1], [])
    kills += [True] * 3
    with pytest.raises(InputError, match="response 0: the process that checks it was killed"):
        reward.score("?", ["2/4"], columns={"answer": [0.5]})
    assert reward(["?"], ["2/4"], answer=[0.5]) == [1]
