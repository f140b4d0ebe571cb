"""The ranks' lives: failures on one rank, interrupts, forks, and their end."""

import gc
import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest

import sidebranch
from sidebranch import ModelError
from sidebranch.api.several import load_rewards
from sidebranch.runtime.parallel.processes import Ranks
from testing import reference, tiny
from testing.waiting import wait_until
from tests.parallel import on_ranks
from tests.parallel.conftest import is_alive, ranks_under

JOB = tiny.candidates(prompts=2)


@pytest.fixture
def split(checkpoint, tmp_path):
    """A scalar reward on ranks of its own, whose files a test may change."""
    reward = sidebranch.load(shutil.copytree(checkpoint(), tmp_path / "model"), device="cpu", tensor_parallel=2)
    reward.expected = pytest.approx(reference.scalar_scores(checkpoint(), *JOB), abs=1e-4)
    reward.on_ranks = lambda *call, group=reward.engine.runners[0].group: group.ranks.run(partial(*call))
    yield reward
    reward.engine.close()


def test_two_ranks_score_and_one_killed_in_mid_call_gives_an_error_and_leaves_no_process(split):
    ranks = ranks_under()
    assert len(ranks) == 2
    assert split.score(*JOB) == split.expected
    split.clear_cache()
    split.on_ranks(on_ranks.fail_between_layers, "killed")
    start = time.monotonic()
    for _ in range(2):
        with pytest.raises(ModelError, match=r"rank 1 of 2 died of signal 9 .* load the reward again"):
            split.score(*JOB)
    print(f"The errors took {time.monotonic() - start:.1f} s")
    assert not any(rank.is_running() for rank in ranks)
    assert not ranks_under()
    split.release()


@pytest.mark.slow
def test_ctrl_c_a_fork_and_a_pool_that_cannot_grow_leave_the_ranks_running_and_in_step(split):
    ranks = ranks_under()
    split.on_ranks(on_ranks.fail_between_layers, "ctrl-c")
    with pytest.raises(KeyboardInterrupt):
        split.score(*JOB)
    assert split.score(*JOB) == split.expected

    if (child := os.fork()) == 0:
        try:
            split.score(*JOB)
        except ModelError as error:
            split.engine.close()
            os._exit(0 if "tensor-parallel ranks" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0

    split.release()
    split.on_ranks(on_ranks.fail_to_grow_pools)
    with pytest.warns(UserWarning, match="goes on in smaller steps"):
        assert split.score(*JOB) == split.expected
    assert ranks_under() == ranks
    assert os.getpgid(0) not in {os.getpgid(rank.pid) for rank in ranks}  # A terminal's Ctrl-C does not reach them.
    addresses = {socket.laddr.ip for rank in ranks for socket in rank.net_connections()}
    assert addresses
    assert addresses <= {"127.0.0.1", "::1"}


@pytest.mark.slow
def test_a_step_that_fails_on_one_rank_restarts_them_all_unless_the_weights_have_changed(split, tmp_path):
    assert split.score(*JOB) == split.expected
    [runner] = split.engine.runners
    first_ranks, step_tokens = ranks_under(), runner.budget.step_tokens
    split.on_ranks(on_ranks.fail_between_layers, "memory")
    with pytest.warns(UserWarning, match="goes on in smaller steps"):
        assert split.score(*JOB) == split.expected
    assert runner.budget.step_tokens == step_tokens // 2
    assert not any(rank.is_running() for rank in first_ranks)

    tiny.save(tmp_path / "model", tiny.make_model(seed=1))
    assert split.score(*JOB) == split.expected
    split.on_ranks(on_ranks.fail_between_layers, "bug")
    with pytest.raises(ModelError, match="its files changed on disk"):
        split.score(*JOB)
    assert not ranks_under()


@pytest.mark.slow
def test_ranks_that_were_stopped_between_calls_start_again_with_an_empty_cache(checkpoint):
    folder = checkpoint(max_position_embeddings=8192)
    reward = sidebranch.load(folder, device="cpu", tensor_parallel=2)
    [runner] = reward.engine.runners
    runner.group.ranks.run(partial(on_ranks.limit_free_memory, [5 * 10**5] * 2))
    reward.score(prompt := "the river stone blue " * 10, ["yes", "no"])
    reward.engine.close()
    responses = ["stone " * runner.budget.cache_tokens, "seven"]  # The first one makes the cache grow.
    found = reward.score(prompt, responses)
    reward.engine.close()
    assert found == pytest.approx(reference.scalar_scores(folder, [prompt] * 2, responses), abs=1e-4)
    assert reward.stats.computed_tokens < reward.stats.input_tokens  # Unwritten KV may be NaN, which causes a rerun.


@pytest.mark.slow
def test_ranks_whose_pools_or_tunings_differ_still_replay_the_same_graphs(split):
    assert split.on_ranks(on_ranks.threshold_once_tuned, [1024, 1024]) == [1024, 1024]
    assert split.on_ranks(on_ranks.threshold_once_tuned, [1024, 2048]) == [None, None]
    [runner] = split.engine.runners
    runner.resources = replace(runner.resources, new_capture=Mock())
    split.on_ranks(on_ranks.pad_like_graphs)
    split.on_ranks(on_ranks.expect_a_full_pool)
    ranks = ranks_under()

    def score_afresh():
        split.clear_cache()
        assert split.score(*JOB) == split.expected

    for _ in range(3):
        score_afresh()
    assert split.on_ranks(on_ranks.has_replayed) == [True, True]
    (_, larger), (_, smaller) = split.on_ranks(on_ranks.budget_and_pool_bytes)
    assert larger > smaller
    runner.fit_pools(runner.budget.cache_tokens, 0)
    assert split.on_ranks(on_ranks.has_replayed) == [False, False]
    score_afresh()
    assert ranks_under() == ranks


@pytest.mark.slow
def test_a_step_whose_all_reduces_differ_gives_no_score(split, monkeypatch):
    split.on_ranks(on_ranks.miscount_all_reduces)
    monkeypatch.setattr(split.engine, "_handle_failure", Mock(side_effect=SystemExit))  # The engine would try again.
    with pytest.raises(SystemExit) as raised:
        split.score(*JOB)
    assert "ran different all-reduces" in str(raised.value.__context__)
    assert not ranks_under()


@pytest.mark.slow
def test_weights_that_change_while_the_ranks_load_are_refused(checkpoint, tmp_path, monkeypatch):
    folder = shutil.copytree(checkpoint(), tmp_path / "model")
    start = Ranks.__init__

    def start_and_save(*arguments):
        start(*arguments)
        tiny.save(folder, tiny.make_model(seed=1))

    monkeypatch.setattr(Ranks, "__init__", start_and_save)
    with pytest.raises(ModelError, match="could hold a mix of old and new weights"):
        sidebranch.load(folder, device="cpu", tensor_parallel=2)
    assert not ranks_under()


@pytest.mark.slow
def test_a_ranks_death_spares_a_served_reward_that_is_not_split(checkpoint, serve):
    whole = {"kind": "scalar", "model": checkpoint()}
    split = whole | {"tensor_parallel": 2}
    rewards = load_rewards({"split": split, "same": split, "whole": whole}, {"device": "cpu"})
    server, body = serve(rewards), dict(zip(("prompts", "responses"), JOB, strict=True))
    runners = rewards["split"].engine.runners
    assert [runner.ranks for runner in runners] == [2, 1]
    expected = pytest.approx(reference.scalar_scores(checkpoint(), *JOB), abs=1e-4)
    assert server.json("/same/v1/score", body)["scores"] == expected
    runners[0].group.ranks.processes[1].kill()
    assert [server.ask(f"/{name}/v1/score", body).status_code for name in rewards] == [503, 503, 200]
    assert server.json("/whole/v1/score", body)["scores"] == expected


@pytest.mark.slow
def test_a_sums_parts_share_ranks_which_end_with_the_reward(checkpoint):
    parts = {name: {"kind": "scalar", "model": checkpoint(name)} for name in ("llama", "qwen2")}
    reward = sidebranch.load({"kind": "sum", "part": parts}, device="cpu", tensor_parallel=2)
    expected = sum(reference.scalar_scores(checkpoint(name), *JOB) for name in parts)
    assert reward.score(*JOB) == pytest.approx(expected, abs=1e-4)
    ranks = ranks_under()
    folder = Path(ranks[0].cmdline()[-1])
    assert (len(ranks), folder.stat().st_mode & 0o777) == (2, 0o700)
    del reward
    gc.collect()
    assert not any(rank.is_running() for rank in ranks)
    assert not folder.exists()


@pytest.mark.slow
def test_a_script_with_its_own_process_group_works_and_its_ranks_end_when_it_is_killed(checkpoint):
    launcher = {"RANK": "3", "LOCAL_RANK": "3", "WORLD_SIZE": "8", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    environment = os.environ | launcher | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    command = [sys.executable, Path(__file__).with_name("beside_a_trainer.py"), checkpoint()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as script:
        try:
            scores, fork = json.loads(script.stdout.readline())
            ranks = ranks_under(script.pid)
            folder = Path(ranks[0].cmdline()[-1])
        finally:
            script.kill()
    try:
        wait_until(lambda: not any(map(is_alive, ranks)), 30)
    finally:
        psutil.Process(fork).kill()
    assert len(ranks) == 2
    assert not folder.exists()
    assert scores == pytest.approx(reference.scalar_scores(checkpoint(), ["river?"] * 2, ["yes", "no"]), abs=1e-4)


@pytest.mark.slow
def test_the_server_scores_and_reports_a_rank_that_dies_while_idle(checkpoint):
    from testing import servers

    with servers.as_a_command(checkpoint(), "--tensor-parallel", 2, "--device", "cpu") as server:
        expected = reference.scalar_scores(checkpoint(), *JOB)
        assert sidebranch.load(server.url).score(*JOB) == pytest.approx(expected, abs=1e-4)
        first, second = ranks_under(server.process.pid)
        first.kill()
        wait_until(lambda: not is_alive(second), 30)
        reply = server.ask("/health")
        assert (reply.status_code, "rank 0 of 2 died" in reply.text) == (503, True)
