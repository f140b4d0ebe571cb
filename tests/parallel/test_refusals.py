"""What cannot be split is refused before any rank starts."""

import json
import shutil

import pytest
import torch

import sidebranch
from sidebranch import InputError, ModelError
from sidebranch.cluster.joining import Cluster, engine_resources
from sidebranch.runtime.parallel import runner
from sidebranch.runtime.parallel.loading import check_devices
from tests.parallel.conftest import SIZES


@pytest.fixture(autouse=True)
def _no_ranks(monkeypatch):
    monkeypatch.setattr(runner, "Ranks", lambda *_: pytest.fail("a rank was started"))


@pytest.mark.parametrize(
    ("sizes", "ranks", "names"),
    [
        ({}, 4, r"num_attention_heads \(6\) or its num_key_value_heads \(2\)$"),
        ({}, 3, r"num_key_value_heads \(2\) or its intermediate_size \(80\)$"),
        ({"intermediate_size": 81}, 2, r"intermediate_size \(81\)$"),
    ],
)
def test_sizes_that_do_not_divide_are_named(sizes, ranks, names, checkpoint):
    with pytest.raises(ModelError, match=f"tensor_parallel is {ranks}, which does not divide its {names}"):
        sidebranch.load(checkpoint(**sizes), tensor_parallel=ranks)


@pytest.mark.parametrize(
    ("sizes", "name"), [({}, r"num_key_value_heads \(2\)"), (SIZES | {"moe_intermediate_size": 30}, "moe_inter")]
)
def test_a_hosted_models_sizes_are_named(sizes, name, family):
    with pytest.raises(ModelError, match=f"does not divide its {name}"):
        sidebranch.load(family("qwen3_moe", True, **sizes), tensor_parallel=4)


def test_a_slice_that_the_fp8_matmul_cannot_take_is_named(checkpoint):
    with pytest.raises(ModelError, match=r"multiple of 16 on each rank, but its intermediate_size \(80\) gives 40"):
        sidebranch.load(checkpoint(), dtype="float8", device="cpu", tensor_parallel=2)


@pytest.mark.parametrize(("dtype", "width", "multiple"), [("bfloat16", 24, 8), ("float32", 12, 4)])
def test_a_slice_that_the_grouped_matmul_cannot_take_is_named(dtype, width, multiple, family):
    cause = rf"{dtype} needs a multiple of {multiple} on each rank, but its moe_intermediate_size \({width}\)"
    with pytest.raises(ModelError, match=cause):
        sidebranch.load(family("qwen3_moe", True, moe_intermediate_size=width), dtype=dtype, tensor_parallel=2)


def test_a_reference_is_checked_before_its_policy_loads(checkpoint):
    with pytest.raises(ModelError, match="does not divide"):
        sidebranch.load(checkpoint(head=False, **SIZES), reference=checkpoint(head=False), tensor_parallel=4)


def test_paths_that_cannot_be_split_say_why(checkpoint, family, semantic, tmp_path):
    quantised = shutil.copytree(family("qwen3_moe"), tmp_path / "quantised")
    config = json.loads((quantised / "config.json").read_text())
    (quantised / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "awq"}}))
    for model, options, cause in [
        (semantic(), {}, "it is an encoder"),
        (checkpoint(), {"backend": "transformers"}, "another library runs it whole, since the backend is"),
        (checkpoint(head=False), {"backend": "transformers", "reference": "none"}, "transformers runs it whole"),
        (family("gpt2"), {"reference": "none"}, "transformers has no .* plan for the layers of 'gpt2'"),
        (quantised, {"reference": "none"}, "its weights are quantised"),
    ]:
        with pytest.raises(ModelError, match=f"tensor_parallel cannot split this model: {cause}"):
            sidebranch.load(model, tensor_parallel=2, **options)


@pytest.mark.parametrize("value", [0, -1, 1.5, "2", True])
def test_the_option_is_a_whole_number(value):
    with pytest.raises(InputError, match="tensor_parallel must be a whole number above 0"):
        sidebranch.load("model", tensor_parallel=value)


def test_too_few_gpus_are_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    check_devices(torch.device("cuda", 2), 2)
    with pytest.raises(InputError, match="needs cuda:2 to cuda:5, but this process sees 4"):
        check_devices(torch.device("cuda", 2), 4)


def test_under_ray_an_engine_takes_the_gpus_of_one_node():
    nodes = [{"CPU": 8.0, "GPU": 6.0}, {"CPU": 8.0, "GPU": 6.0}]
    assert Cluster(None, 2, engine_resources(nodes, 2, "auto", ranks=4), None, 4).bundle == {"CPU": 1, "GPU": 4}
    with pytest.raises(InputError, match="3 engines need 4 GPUs of one node each, but the Ray cluster has room for 2"):
        engine_resources(nodes, 3, "auto", ranks=4)


def test_the_ranks_divide_the_threads_and_ignore_a_launcher(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 9)
    for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "ACCELERATE_USE_FSDP", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "1")
    environment = runner._environment(4)
    assert environment["OMP_NUM_THREADS"] == "2"
    assert environment["NCCL_SOCKET_IFNAME"].startswith("=lo")
    assert not environment.keys() & {"RANK", "WORLD_SIZE", "MASTER_ADDR", "ACCELERATE_USE_FSDP"}
