"""Which GPUs Slurm has granted a job, and when a fault of theirs is the node's."""

import os

import pytest

from runnerd.agent import messages
from runnerd.agent.errors import SettingError
from runnerd.agent.gpus import lease, vendors
from runnerd.agent.gpus.fitness import Unfit
from tests.agent.examples import SPEC
from tests.agent.gpus.test_gpus import MIG_LIST, only_our_tools  # noqa: F401
from tests.agent.gpus.test_healthy_gpus import BOTH
from tests.testbed.gpu_tools import (
    GPU_IS_LOST,
    NO_AMD_DRIVER,
    NO_NVIDIA_DRIVER,
    NO_YAML,
    NvidiaSmi,
    Tool,
    amd_smi,
    one_amd_gpu,
)


@pytest.mark.parametrize(
    ("name", "failure", "words"),
    [
        ("nvidia-smi", "echo nonsense; exit 0", "cannot read what nvidia-smi printed"),
        ("nvidia-smi", "exit 0", "lists no GPU"),
        ("nvidia-smi", "echo 'cannot find libnvidia-ml.so'; exit 12", "libnvidia-ml.so"),
        ("nvidia-smi", "sleep 600", "nvidia-smi hangs"),
        ("amd-smi", NO_YAML, "No module named 'yaml'"),
        ("rocm-smi", "echo '[1, null]'; exit 0", "cannot read what rocm-smi printed"),
    ],
)
def test_tool_that_gives_no_answer_is_a_warning_and_slurms_word_is_taken(
    tmp_path, monkeypatch, capfd, name, failure, words
):
    Tool(tmp_path, name).fail(failure)
    vendor = "nvidia" if name == "nvidia-smi" else "amd"
    monkeypatch.setenv(vendors.VARIABLES[vendor], "2,3")
    granted = lease.probe(SPEC._replace(gpus=2, probe_timeout=0.3 if "sleep" in failure else 30))
    assert [(gpu.vendor, gpu.selector) for gpu in granted] == [(vendor, "2"), (vendor, "3")]
    (warning,) = capfd.readouterr().err.splitlines()
    assert "warning: " in warning and words in warning


@pytest.mark.parametrize(
    ("name", "failure", "variables"),
    [
        ("nvidia-smi", GPU_IS_LOST, BOTH),
        ("nvidia-smi", "echo 'Driver/library version mismatch'; exit 18", BOTH),
        ("nvidia-smi", "echo 'No devices were found'; exit 6", BOTH),
        ("nvidia-smi", NO_NVIDIA_DRIVER, BOTH),
        ("amd-smi", NO_AMD_DRIVER, {"ROCR_VISIBLE_DEVICES": "0"}),
    ],
)
def test_fault_that_the_granted_vendors_tool_reports_blames_the_node(
    tmp_path, under_slurm, name, failure, variables
):
    Tool(tmp_path, name).fail(failure)
    with pytest.raises(Unfit, match=name) as caught:
        under_slurm(**variables)
    assert caught.value.blame == messages.HOST_UNFIT


@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
def test_other_vendors_missing_driver_is_no_fault_of_the_node(tmp_path, under_slurm, vendor):
    (tmp_path / f"{vendor}-driver").touch()
    Tool(tmp_path, "nvidia-smi").fail(NO_NVIDIA_DRIVER if vendor == "amd" else "exit 12")
    Tool(tmp_path, "amd-smi").fail(NO_YAML if vendor == "amd" else NO_AMD_DRIVER)
    assert [gpu.vendor for gpu in under_slurm(**BOTH)] == [vendor]


def test_integrated_gpu_is_not_granted_along_with_a_card(tmp_path, under_slurm):
    tool = NvidiaSmi(tmp_path, 1)
    one_amd_gpu(tmp_path)
    assert [gpu.id for gpu in under_slurm(**BOTH)] == tool.ids


def test_integrated_gpu_does_not_stand_in_for_cards_whose_tool_fails(tmp_path, under_slurm):
    (tmp_path / "nvidia-driver").touch()
    NvidiaSmi(tmp_path, 4).fail("exit 12")
    one_amd_gpu(tmp_path)
    (gpu,) = under_slurm(CUDA_VISIBLE_DEVICES="3", ROCR_VISIBLE_DEVICES="3")
    assert (gpu.vendor, gpu.id) == ("nvidia", "3")


def test_only_a_granted_gpus_fault_counts(tmp_path, under_slurm):
    NvidiaSmi(tmp_path, 2).show(errors={1: 3})
    assert len(under_slurm(CUDA_VISIBLE_DEVICES="0")) == 1
    with pytest.raises(Unfit, match="GPU 1: it has 3 uncorrected") as caught:
        under_slurm(CUDA_VISIBLE_DEVICES="1")
    assert caught.value.code == "host-unfit"


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"CUDA_VISIBLE_DEVICES": "NoDevFiles"},
        {"CUDA_VISIBLE_DEVICES": "1", "SLURM_JOB_GPUS": "1", "SLURM_GPUS_ON_NODE": "1"},
    ],
)
def test_too_small_a_grant_blames_the_request_and_no_node(tmp_path, under_slurm, variables):
    NvidiaSmi(tmp_path, 4).fail(GPU_IS_LOST)
    with pytest.raises(SettingError, match=r"gpus = 2.*slurm\.args") as raised:
        under_slurm(2, **variables)
    assert (raised.value.code, raised.value.key) == ("too-few-gpus-granted", "pool.gpus")


@pytest.mark.parametrize(
    ("visible", "count", "variables", "indices"),
    [
        (4, 2, {"SLURM_JOB_GPUS": "1,3", "SLURM_GPUS_ON_NODE": "2"}, [1, 3]),
        (2, 2, {"SLURM_JOB_GPUS": "2,3"}, [0, 1]),  # a cgroup hides the others
        (2, 1, {"SLURM_JOB_GPUS": "1,2", "SLURM_GPUS_ON_NODE": "2"}, [0, 1]),
        (2, 2, {"SLURM_GPUS_ON_NODE": "2"}, [0, 1]),
        (4, 1, {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, [0, 1, 2, 3]),  # --exclusive
        (1, 1, {"SLURM_SHARDS_ON_NODE": "3"}, [0]),
        (4, 2, {"SLURM_SHARDS_ON_NODE": "2", "CUDA_VISIBLE_DEVICES": "3"}, [3]),
    ],
)
def test_grant_is_read_from_whichever_variables_the_site_sets(
    tmp_path, under_slurm, visible, count, variables, indices
):
    tool = NvidiaSmi(tmp_path, visible)
    assert [gpu.id for gpu in under_slurm(count, **variables)] == [tool.ids[n] for n in indices]


@pytest.mark.parametrize("variables", [{"SLURM_JOB_GPUS": "1"}, {"SLURM_GPUS_ON_NODE": "1"}])
def test_grant_without_a_vendors_variable_needs_no_tool(under_slurm, variables):
    assert len(under_slurm(**variables)) == 1


def test_without_a_tool_a_gpu_keeps_the_index_that_it_has_outside_the_cgroup(under_slurm):
    (gpu,) = under_slurm(CUDA_VISIBLE_DEVICES="0", SLURM_JOB_GPUS="3")
    assert (gpu.id, gpu.selector) == ("3", "0")


def test_grant_may_name_gpus_by_uuid_or_by_its_beginning(tmp_path, under_slurm):
    tool = NvidiaSmi(tmp_path, 4)
    granted = under_slurm(2, CUDA_VISIBLE_DEVICES=f"{tool.ids[1]},{tool.ids[3][:12]}")
    assert [gpu.id for gpu in granted] == [tool.ids[1], tool.ids[3]]


def test_granted_mig_instance_is_taken_even_if_the_tool_does_not_list_it(
    tmp_path, under_slurm, capfd
):
    tool = NvidiaSmi(tmp_path, 2)
    tool.show(mig=[1], without=[0], used={1: "[Insufficient Permissions]"})
    tool.answer("-L", MIG_LIST.format(*tool.ids))
    assert [gpu.number for gpu in under_slurm(CUDA_VISIBLE_DEVICES="MIG-bbbb")] == ["1:1"]
    assert capfd.readouterr().err == ""
    tool.answer("-L", "")
    assert [gpu.id for gpu in under_slurm(CUDA_VISIBLE_DEVICES="MIG-bbbb")] == ["MIG-bbbb"]
    assert "warning: " in capfd.readouterr().err


def test_amd_index_counts_only_the_gpus_that_a_cgroup_lets_the_job_open(
    tmp_path, under_slurm, monkeypatch
):
    amd_smi(tmp_path)  # it lists both, and the runtime's first is c1
    for number in range(2):
        (tmp_path / f"pci/0000:c{number}:00.0/drm/renderD{128 + number}").mkdir(parents=True)
    monkeypatch.setattr(
        os,
        "access",
        lambda path, *args, real=os.access: path == "/dev/dri/renderD128" or real(path, *args),
    )
    assert [gpu.id for gpu in under_slurm(ROCR_VISIBLE_DEVICES="0")] == ["0000:c0:00.0"]
