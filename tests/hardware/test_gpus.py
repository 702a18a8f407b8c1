import os

import psutil
import pytest

from launcher.hardware import host
from launcher.hardware.gpu_specs import named_gpu, recognise_gpu
from launcher.hardware.gpus import detect_gpus
from tests.support.files import write
from tests.support.processes import fmlaunch


def indexes(plan):
    return [gpu["index"] for gpu in plan["gpus"]]


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (None, list(range(8))),
        ("4,5,6,7", [4, 5, 6, 7]),
        ("3, 1,", [3, 1]),
        ("0,2,-1,1", [0, 2]),
        ("1,9,2", [1]),
        ("1gpu,2", [1, 2]),
        ("GPU-0005cafe-0000,GPU-0002", [5, 2]),
        ("GPU-0001,GPU-000", [1]),
        ("1,1", []),
        ("9", []),
    ],
)
def test_the_mask_is_read_as_cuda_reads_it(gpus, dry, mask, expected):
    gpus(mask)
    plan = dry("--config=tiny")
    assert indexes(plan) == expected
    assert plan["settings"]["device"]["value"] == "cuda"
    assert f"--nproc_per_node={len(expected) or 1}" in plan["command"]


def test_two_workers_take_the_first_two_and_five_are_too_many(gpus, fm):
    gpus("4,5,6,7")
    assert "2 x NVIDIA A100-SXM4-80GB (GPU 4,5)" in fm("--config=tiny", "--n_gpus=2", "--dry-run").err
    outcome = fm("--config=tiny", "--n_gpus=5")
    assert outcome.status == 2
    assert "more than the 4 visible GPUs" in outcome.err


@pytest.mark.parametrize(
    "mask", ["MIG-0001beef-0000", "MIG-GPU-0002cafe-0000/6/0", "MIG-0001beef-0000,MIG-0000beef-0000"]
)
def test_a_mig_device_is_one_gpu_with_the_slices_memory(gpus, dry, mask):
    gpus(mask, mig=2)
    assert [(gpu["index"], gpu["uuid"], gpu["memory_gib"]) for gpu in dry()["gpus"]] == [(2, "MIG-0001beef-0000", 10)]


@pytest.mark.parametrize(
    ("machine", "words"),
    [
        ({"init": 18}, "version mismatch"),
        ({"init": 9}, "Driver Not Loaded"),
        ({"lost": 3}, "GPU 3 cannot be used: GPU is lost"),
        ({"memory": 15}, "GPU is lost"),
        ({"gpus": 0}, "shows no GPU"),
        ({"mask": "8"}, "names none of the 8 GPUs"),
    ],
)
def test_a_broken_machine_is_an_error_and_never_a_cpu_run(gpus, fm, machine, words):
    gpus(**machine)
    outcome = fm("--config=tiny")
    assert outcome.status == 1
    assert words in outcome.err
    assert not os.listdir()
    assert words in fm("--config=tiny", "--dry-run").err


def test_neither_an_unsupported_query_nor_a_masked_fault_loses_a_gpu(gpus, dry):
    gpus("0,1", memory=3, lost=5)
    assert [(gpu["index"], gpu["memory_gib"]) for gpu in dry()["gpus"]] == [(0, None), (1, None)]


def test_the_cpu_is_taken_only_openly(gpus, fm, dry):
    assert dry("--device=cpu")["env"]["CUDA_VISIBLE_DEVICES"] == ""
    gpus("")
    assert "CPU (CUDA_VISIBLE_DEVICES is empty)" in fm("--dry-run").err
    assert fm("--config=tiny", "--device=cuda").status == 1


def test_mixed_gpus_are_numbered_as_nvml_numbers_them(gpus, dry):
    assert "CUDA_DEVICE_ORDER" not in dry()["env"]
    gpus(odd=0)
    assert dry()["env"]["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"


def test_the_library_is_found_on_the_search_path_or_its_absence_is_stated(nvml_library, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert (
        "8 x NVIDIA A100"
        in fmlaunch("--dry-run", env=os.environ | {"LD_LIBRARY_PATH": str(nvml_library.parent)}).stderr
    )
    if not os.path.exists("/proc/driver/nvidia"):
        assert "CPU (no NVIDIA driver was found)" in fmlaunch("--dry-run").stderr


def test_ranks_share_the_cores_that_they_really_have(dry, monkeypatch, tmp_path):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: 64)
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: list(range(24)))
    assert dry("--n_gpus=8")["env"]["OMP_NUM_THREADS"] == "3"
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: list(range(4)))
    assert "8 ranks share 4 cores; ask for more." in dry("--n_gpus=8")["warnings"]
    for name, text in {
        "cpu.max": "200000 100000",
        "cpu/cpu.cfs_quota_us": "200000",
        "cpu/cpu.cfs_period_us": "100000",
    }.items():
        write(name, text)
    assert dry("--n_gpus=1")["env"]["OMP_NUM_THREADS"] == "2"
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    assert dry()["env"]["OMP_NUM_THREADS"] == "7"


@pytest.mark.parametrize(
    ("name", "card"),
    [
        ("NVIDIA A100-SXM4-40GB", "A100-40"),
        ("NVIDIA A100 80GB PCIe", "A100"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA GeForce RTX 4090", "RTX4090"),
    ],
)
def test_cards_are_known_by_nvmls_names(name, card):
    assert recognise_gpu(name) == named_gpu(card.lower())
    assert recognise_gpu(name).name == card


def test_a_gpu_that_the_job_may_not_open_is_not_counted(gpus):
    gpus(gpus=3, forbidden=0)
    assert [gpu.index for gpu in detect_gpus({}).gpus] == [1, 2]
    assert [gpu.index for gpu in detect_gpus({"CUDA_VISIBLE_DEVICES": "1"}).gpus] == [2]


@pytest.mark.parametrize(
    ("name", "known_as"),
    [
        ("NVIDIA H100 NVL", "H100-NVL"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", None),
        ("NVIDIA A800-SXM4-40GB", "A800-40"),
        ("NVIDIA A10G", "A10G"),
        ("a100-40g", "A100-40"),
        ("NVIDIA H20-3e", "H20-3e"),
        ("Tesla V100-PCIE-16GB", "V100-PCIe-16"),
        ("NVIDIA GH200 480GB", "GH200"),
        ("NVIDIA GB200", "GB200"),
        ("NVIDIA RTX 6000 Ada Generation", "RTX6000-Ada"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTX-PRO-6000"),
        ("NVIDIA L40", "L40"),
    ],
)
def test_a_variant_is_not_taken_for_its_family(name, known_as):
    assert getattr(recognise_gpu(name), "name", None) == known_as
