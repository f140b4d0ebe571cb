"""What `check`, `bench` and `train` do only on a GPU."""

from dataclasses import replace
from unittest.mock import Mock

import pynvml
import pytest
import torch

from sidebranch import InputError
from sidebranch.api.building import prepare
from sidebranch.benchmark import check, run
from sidebranch.benchmark.ceilings import measure_ceilings
from sidebranch.benchmark.machine import describe_machine, describe_placement, find_gpu
from sidebranch.benchmark.subject import open_subject
from sidebranch.benchmark.workloads import Workload
from sidebranch.runtime.placement import choose_placement
from sidebranch.training.settings import Tuning
from testing.workloads import KernelWorkloads
from tests.cuda.models import ONE_LAYER


@pytest.fixture
def model(checkpoint, card):
    with card.outside():
        return checkpoint("gemma2", **ONE_LAYER)


def test_check_passes_on_a_soft_capped_model_in_bfloat16(model, card, monkeypatch):
    job = replace(check.BEST_OF_N, prompt_tokens=(2, 2), responses=4, response_tokens=(1, 1), prompts=(1, 1))
    monkeypatch.setattr(check, "BEST_OF_N", job)
    [result] = check.check_model({"model": model})
    assert result.holds
    assert describe_placement(result.placement) == "Simulated GPU, bfloat16, triton backend"


def test_bench_reports_the_gpu_and_its_energy(model, card, monkeypatch):
    for name in dir(pynvml):
        if name.startswith(("nvmlInit", "nvmlDeviceGet")):
            monkeypatch.setattr(pynvml, name, Mock(side_effect=pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)))
    placement = choose_placement("auto", "auto", "auto")
    with pytest.warns(UserWarning, match="NVML does not report on cuda:0"):
        assert find_gpu(placement.device) is None
    for name in ("nvmlInit", "nvmlDeviceGetHandleByUUID", "nvmlSystemGetDriverVersion"):
        monkeypatch.setattr(pynvml, name, lambda *_: "580")
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEnergyConsumption", Mock(side_effect=range(0, 10**9, 1000)))
    monkeypatch.setattr(run, "_LEAST_GPU_SECONDS", 0)
    machine = describe_machine(placement)
    assert (machine["hardware"]["gpu"], machine["versions"]["driver"]) == ("Simulated GPU", "580")
    subject, ceilings = open_subject({"model": model}, None), measure_ceilings(placement, rehearse=True)
    assert run.measure_alone(subject, Workload("", ["a"], ["b"]), 1, ceilings)["gpu"]["joules_per_1000_scores"] > 0


def test_a_launcher_picks_the_gpu_to_train_on_and_a_flag_cannot(model, card, tmp_path, monkeypatch):
    training = pytest.importorskip("sidebranch.training.starting")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(training, "PartialState", Mock())

    def start(device):
        with training.start_run(
            "scalar", {"model": model, "device": device}, {}, Tuning(), (Mock(), Mock()), tmp_path / "o", None
        ) as started:
            return started.setup.placement.device

    with pytest.raises(InputError, match="CUDA_VISIBLE_DEVICES"):
        start("cuda:1")
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert start("cuda").index == 1


def test_kernels_are_timed_in_bfloat16_by_tritons_timer(card, monkeypatch):
    monkeypatch.setattr("triton.testing.do_bench", lambda work, return_mode: work())
    kernels = KernelWorkloads(torch.device("cuda", 0), choose_placement("auto", "auto", "auto").ops)
    assert (kernels.random(2).dtype, kernels.seconds(lambda: 2.0)) == (torch.bfloat16, 0.002)


def test_an_old_gpu_and_a_missing_one_are_refused(model, card, monkeypatch):
    with pytest.raises(InputError, match="sees 1 GPU"):
        prepare(model, device="cuda:1")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    with pytest.raises(InputError, match="Ampere or later"):
        prepare(model)
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    with pytest.raises(InputError, match="exists for Linux only"):
        prepare(model)
