"""The simulated card and the strict interpreter must refuse what CUDA does, or their silence would mean nothing."""

import pytest
import torch

triton = pytest.importorskip("triton")
tl = triton.language


@pytest.fixture
def side(card):
    """A second stream, and a tensor that the first is still writing."""
    return torch.cuda.Stream(), torch.zeros(4, device="cuda")


def assert_fault(card, cause, work):
    with pytest.raises(AssertionError, match=cause):
        work()
    card.faults.clear()


def test_a_stream_needs_an_event_to_read_anothers_result(card, side):
    stream, values = side
    event = torch.cuda.current_stream().record_event()
    with torch.cuda.stream(stream):
        assert_fault(card, "nothing orders add after zeros", lambda: values + 1)
        stream.wait_event(event)
        assert (values + 1).tolist() == [1] * 4


def test_the_host_must_wait_for_a_pinned_copy(card, side):
    host = torch.empty(4, pin_memory=True).copy_(side[1], non_blocking=True)
    assert_fault(card, "the host's read after copy_", host.numpy)
    torch.cuda.synchronize()
    assert not host.numpy().any()


def test_memory_must_outlive_its_use_on_another_stream(card):
    stream, values = torch.cuda.Stream(), torch.zeros(4, device="cuda")
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        values.add_(1)
    del values
    assert "freed while add_" in card.faults.pop()


def test_devices_do_not_mix(card, side):
    with pytest.raises(RuntimeError, match="same device"):
        side[1] + torch.ones(4)
    with pytest.raises(TypeError, match="numpy"):
        side[1].numpy()


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x.sum().item(),
        lambda x: x.cpu(),
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: torch.tensor([1], device="cuda"),
        lambda x: torch.empty(1, pin_memory=True),
        lambda x: torch.cuda.empty_cache(),
        lambda x: torch.cuda.current_stream().record_event().query(),
    ],
)
def test_a_capture_refuses_whatever_involves_the_host(work, card, side):
    graph = torch.cuda.CUDAGraph()
    with pytest.raises(RuntimeError, match="default stream"):
        graph.capture_begin()
    with torch.cuda.stream(side[0]):
        graph.capture_begin()
        with pytest.raises(RuntimeError, match="does not permit"):
            work(side[1])
        with pytest.raises(RuntimeError, match="invalidated"):
            graph.capture_end()


def test_a_replay_runs_what_the_capture_did_not_and_on_the_same_memory(card):
    with torch.cuda.stream(torch.cuda.Stream()):
        graphs, total, step = [torch.cuda.CUDAGraph() for _ in range(2)], *torch.zeros(2, 1, device="cuda")
        step = step + 1
        for graph in graphs:
            graph.capture_begin()
            total.add_(step * 2)
            graph.capture_end()
        assert total.item() == 0
        step.fill_(3)
        graph.replay()
        assert total.item() == 6
        del step
        assert_fault(card, "memory that has been freed", graph.replay)
        graphs[0].reset()
        assert_fault(card, "workspace", graph.replay)


@triton.jit
def _copy(source, target, READ: tl.constexpr, WRITE: tl.constexpr, KEPT: tl.constexpr):
    columns = tl.arange(0, 4)
    values = tl.load(source + tl.program_id(0) * READ + columns, columns < KEPT)
    tl.store(target + tl.program_id(0) * WRITE + columns, values * values + values)


@pytest.fixture
def interpreted(triton_device):
    if triton_device != "cpu":
        pytest.skip("this machine has a real GPU")


@pytest.mark.parametrize(
    ("read", "write", "in_place", "cause"),
    [
        (5, 4, False, "reads outside"),
        (4, 5, False, "writes outside"),
        (4, 3, False, "two programs"),
        (2, 4, True, "reads what"),
    ],
)
def test_the_interpreter_finds_overruns_and_races(read, write, in_place, cause, interpreted):
    source = torch.ones(8)
    with pytest.raises(AssertionError, match=cause):
        _copy[(2,)](source, source if in_place else torch.ones(8), read, write, 4)


def test_the_interpreter_rounds_bfloat16_as_torch_does_and_poisons_what_a_mask_leaves(interpreted):
    source = torch.randn(64, 4, generator=torch.Generator().manual_seed(0)).bfloat16()
    _copy[(64,)](source, target := torch.empty_like(source), 4, 4, 3)
    assert target[:, :3].equal((source * source + source)[:, :3])
    assert target[:, 3].isnan().all()
