"""Only a reported fault makes a GPU unfit, and only somebody's work makes it busy.

The tools' answers follow their sources and public reports. None was captured from a GPU here.
"""

import json
import os

import pytest

from runnerd.agent import messages
from runnerd.agent.gpus import discovery, lease
from runnerd.agent.gpus.fitness import Unfit
from tests.agent.examples import SPEC
from tests.agent.gpus.test_gpus import MIG_LIST, MIG_REPORT, only_our_tools  # noqa: F401
from tests.testbed.gpu_tools import (
    GPU_IS_LOST,
    NO_AMD_DRIVER,
    NO_YAML,
    NvidiaSmi,
    Tool,
    amd_process,
    amd_smi,
    one_amd_gpu,
    rocm_smi,
)

BOTH = {"CUDA_VISIBLE_DEVICES": "0", "ROCR_VISIBLE_DEVICES": "0"}  # Slurm's default


def nvidia_row(directory, row, before=""):
    tool = NvidiaSmi(directory, 1)
    tool.answer("query-gpu", before + row.format(uuid=tool.ids[0]) + "\n")
    return tool


def rocm_6_0(directory):
    metric = [{"gpu": 0, "mem_usage": {"used_vram": 10}}]
    one_amd_gpu(directory, metric=metric, process=[{"gpu": 0, "process_info": "Not Found"}])


def rocm_6_0_with_one_gpu_visible(directory):
    one_amd_gpu(
        directory,
        list={"gpu": 0, "bdf": "0000:c1:00.0"},
        metric={"gpu": 0, "mem_usage": {"used_vram": 10}},
        process={"gpu": 0, "process_info": "Not Found"},
    )


def rocm_7_0_without_the_groups(directory):
    one_amd_gpu(directory, list='WARNING: missing required groups\n[{"gpu": 0, "bdf": "N/A"}]')
    rocm_smi(directory)


def amd_smi_that_cannot_start(directory):
    one_amd_gpu(directory).fail(NO_YAML)
    rocm_smi(directory)


def amd_smi_whose_interpreter_is_missing(directory):
    one_amd_gpu(directory)
    (directory / "amd-smi").write_text("#!/nonexistent/python3\n")
    rocm_smi(directory)


def amd_memory_not_reported(directory):
    one_amd_gpu(directory, metric=[{"gpu": 0, "mem_usage": {"used_vram": "N/A"}}])


def amd_partition_without_metrics(directory):
    one_amd_gpu(directory, metric={"gpu_data": [{"gpu": 0, "mem_usage": "N/A"}]})


def amd_processes_need_root(directory):
    one_amd_gpu(directory).fail('[ $1 != process ] || { echo "requires elevation" >&2; exit 1; }')


def amd_cpu_metrics_come_first(directory):
    metric = [{"gpu": 0, "mem_usage": {"used_vram": 10}}]
    documents = [[{"cpu": 0}], [{"core": 0}], metric]
    one_amd_gpu(directory, metric="\n".join(json.dumps(each, indent=4) for each in documents))


def amd_warning_in_brackets(directory):
    one_amd_gpu(directory, list='[WARNING] old driver\n[{"gpu": 0, "bdf": "0000:c1:00.0"}]')


def amd_process_with_no_memory(directory):
    one_amd_gpu(directory, amd_process("gpuagent", vram=0))


def amd_desktop_with_a_shortened_name(directory):
    one_amd_gpu(directory, amd_process("gnome-remote-de", vram=700), used=900)


def rocm_smi_without_memory(directory):
    Tool(directory, "rocm-smi").answer("showuniqueid", {"card0": {"PCI Bus": "0000:A3:00.0"}})


def rocm_smi_with_an_unsupported_query(directory):
    rocm_smi(directory).fail("trap 'exit 2' EXIT")


def nvidia_node_with_rocm_installed(directory):
    NvidiaSmi(directory, 1)
    one_amd_gpu(directory).fail(NO_AMD_DRIVER)


def nvidia_node_with_a_broken_amd_smi(directory):
    NvidiaSmi(directory, 1)
    one_amd_gpu(directory).fail(NO_YAML)


def amd_node_with_a_broken_nvidia_smi(directory):
    one_amd_gpu(directory)
    NvidiaSmi(directory, 1).fail("echo 'Failed to initialize NVML'; exit 18")


def idle_desktop(directory):
    NvidiaSmi(directory, 1).show_processes(300, ("C+G", "/usr/bin/kwin_wayland", 25))


def desktop_with_large_screens(directory):
    desktop = ("G", "/usr/lib/xorg/Xorg", 600), ("G", "/usr/bin/gnome-shell", 300)
    NvidiaSmi(directory, 1).show_processes(1200, *desktop, ("C+G", "/usr/bin/nautilus", 30))


def idle_mps_server(directory):
    NvidiaSmi(directory, 1).show_processes(35, ("C", "nvidia-cuda-mps-server", 30))


def nvidia_process_with_no_memory(directory):
    NvidiaSmi(directory, 1).show_processes(4, ("C", "/usr/bin/exporter", 0))


def nvidia_processes_not_supported(directory):
    NvidiaSmi(directory, 1).answer("query-compute-apps", "[N/A], [N/A], [N/A], [N/A]\n")


def jetson(directory):
    uuid = "54d0709b-558d-5a59-9c65-0c5fc14a21a4"
    nvidia_row(directory, f"0, {uuid}, Orin (nvgpu)" + ", [N/A]" * 6)


def nvidia_without_brackets(directory):
    nvidia_row(directory, "0, {uuid}, NVIDIA GB10, 0:01:00.0, N/A, N/A, 0, N/A, N/A")


def nvidia_notice_and_comma_in_a_name(directory):
    row = "0, {uuid}, Acme, Inc. T4, 0:01:00.0, 15360, 0, 0, [N/A], 0"
    nvidia_row(directory, row, before="Warning: persistence mode is disabled\n")


HEALTHY = [
    rocm_6_0,
    rocm_6_0_with_one_gpu_visible,
    rocm_7_0_without_the_groups,
    amd_smi_that_cannot_start,
    amd_smi_whose_interpreter_is_missing,
    amd_memory_not_reported,
    amd_partition_without_metrics,
    amd_processes_need_root,
    amd_cpu_metrics_come_first,
    amd_warning_in_brackets,
    amd_process_with_no_memory,
    amd_desktop_with_a_shortened_name,
    rocm_smi_without_memory,
    rocm_smi_with_an_unsupported_query,
    nvidia_node_with_rocm_installed,
    nvidia_node_with_a_broken_amd_smi,
    amd_node_with_a_broken_nvidia_smi,
    idle_desktop,
    desktop_with_large_screens,
    idle_mps_server,
    nvidia_process_with_no_memory,
    nvidia_processes_not_supported,
    jetson,
    nvidia_without_brackets,
    nvidia_notice_and_comma_in_a_name,
]


def holder(ignored=()):
    return discovery.discover(30, 512, ignored).gpus[0].holder


@pytest.mark.parametrize("machine", HEALTHY)
def test_healthy_machine_gives_its_gpu_to_a_lease_and_under_slurm(tmp_path, under_slurm, machine):
    machine(tmp_path)
    inventory = discovery.discover(30, 512)
    assert inventory.problem == ""
    first = inventory.gpus[0]
    assert (first.holder, first.fault) == ("", "")
    assert lease.probe(SPEC._replace(gpus=1, lease=[first.id])) == [first]
    assert [gpu.id for gpu in under_slurm(**BOTH)] == [first.id]


def test_jetsons_gpu_is_selected_by_its_index(tmp_path):
    jetson(tmp_path)
    assert discovery.discover(30, 512).gpus[0].selector == "0"


def test_hung_tool_takes_no_time_from_the_other_vendors(tmp_path):
    NvidiaSmi(tmp_path, 1).fail("sleep 600")
    one_amd_gpu(tmp_path).fail("sleep 0.2")
    assert [gpu.vendor for gpu in discovery.discover(10, 512).gpus] == ["amd"]


def test_failure_of_both_amd_tools_names_both(tmp_path):
    one_amd_gpu(tmp_path).fail(NO_YAML)
    rocm_smi(tmp_path).fail("echo nonsense; exit 0")
    problem = discovery.discover(30, 512).problem
    assert "No module named 'yaml'" in problem and "rocm-smi printed: nonsense" in problem


def test_amd_gpu_of_which_nothing_is_known_is_not_taken_for_free(tmp_path):
    one_amd_gpu(tmp_path, metric="nonsense", process="nonsense")
    assert "cannot read" in discovery.discover(30, 512).problem


def test_reset_that_any_column_asks_for_is_a_fault(tmp_path):
    nvidia_row(tmp_path, "0, {uuid}, A40, 0:01:00.0, 46068, 0, [GPU requires reset], [N/A], 0")
    assert "GPU requires reset" in discovery.discover(30, 512).gpus[0].fault


def test_failure_of_the_leased_vendors_tool_blames_only_its_gpu(tmp_path):
    tool = NvidiaSmi(tmp_path, 1)
    tool.fail(GPU_IS_LOST)
    amd_smi(tmp_path)
    with pytest.raises(Unfit, match="device handle") as caught:
        lease.probe(SPEC._replace(gpus=1, lease=tool.ids))
    assert (caught.value.blame, caught.value.ids) == (messages.GPUS_UNFIT, tool.ids)


# Who makes a GPU busy


@pytest.mark.parametrize(
    ("used", "processes", "expected"),
    [
        (300, [("C", "python", 200), ("C+G", "kwin_wayland", 25)], "process 4000 is using it"),
        ("[N/A]", [("C", "python", "[N/A]")], "process 4000 is using it"),
        (300, [("C", "/home/Xorg/train", 200)], "process 4000 is using it"),
        (4000, [("C", "nvidia-cuda-mps-server", 3990)], "4000 MiB of its memory are in use"),
        (4000, [("G", "Xorg", 600), ("G", "blender", 3000)], "3400 MiB of its memory are in use"),
    ],
)
def test_work_beside_a_desktop_still_makes_an_nvidia_gpu_busy(tmp_path, used, processes, expected):
    NvidiaSmi(tmp_path, 1).show_processes(used, *processes)
    assert holder() == expected


@pytest.mark.parametrize(
    "entry",
    [
        {"process_list": [amd_process("Xorg", 50, pid=1), amd_process("python", 100)]},
        {"process_list": [amd_process("python", vram=0, gtt=9000)]},  # an APU
        {"process_list": [amd_process("python", 100, is_readable=False)]},
        {"process_info": {"name": "python", "pid": 4000, "mem_usage": 4096}},  # ROCm 6.0
    ],
)
def test_work_makes_an_amd_gpu_busy_however_it_is_shown(tmp_path, entry):
    one_amd_gpu(tmp_path, process=[{"gpu": 0, **entry}])
    assert holder() == "process 4000 is using it"


@pytest.mark.parametrize("kind", ["C", "G"])
@pytest.mark.parametrize("name", ["monitor", "mon*", "/opt/my tools/monitor"])
def test_ignored_process_and_its_memory_do_not_count(tmp_path, kind, name):
    tool = NvidiaSmi(tmp_path, 1)
    monitor = (kind, "/opt/my tools/monitor --out=/var/log/gpu", 2000)
    tool.show_processes(2100, monitor)
    assert holder(["other"])
    assert holder([name]) == ""
    tool.show_processes(3000, monitor)
    assert holder([name]) == "1000 MiB of its memory are in use"


def test_another_users_amd_process_is_ignored_by_the_name_in_proc(tmp_path):
    one_amd_gpu(tmp_path, amd_process("", 2000, pid=os.getpid(), is_readable=False), used=2100)
    with open("/proc/self/comm") as file:
        name = file.read().strip()
    assert holder()
    assert holder([name]) == ""


def test_ignored_process_leaves_its_mig_instance_free(tmp_path):
    tool = NvidiaSmi(tmp_path, 2)
    tool.show(mig=[1], used={1: 9059}, processes={1: 77})
    tool.answer("-L", MIG_LIST.format(*tool.ids))
    process = (
        "<process_info><gpu_instance_id>2</gpu_instance_id><pid>78</pid>"
        "<process_name>monitor</process_name><used_memory>8900 MiB</used_memory></process_info>"
    )
    tool.answer("-q", MIG_REPORT.replace("</gpu>", f"<processes>{process}</processes></gpu>"))
    assert discovery.discover(30, 512).gpus[2].holder == "process 78 is using it"
    assert discovery.discover(30, 512, ["monitor"]).gpus[2].holder == ""
