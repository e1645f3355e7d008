"""Under a scheduler that only counts GPUs, the agents choose them."""

import pytest

from runnerd.agent import messages
from runnerd.agent.errors import SettingError
from runnerd.agent.gpus import lease
from runnerd.agent.gpus.fitness import Unfit
from runnerd.agent.pbs.profile import PROFILE as PBS
from runnerd.backends.htcondor.description import PROFILE as HTCONDOR
from tests.agent.examples import SPEC
from tests.testbed.gpu_tools import GPU_IS_LOST, NvidiaSmi

ONE = SPEC._replace(scheduler=PBS, gpus=1, idle_gpu_mib=0)


@pytest.fixture
def smi(tmp_path, monkeypatch):
    for name in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin:/bin")
    yield NvidiaSmi(tmp_path, 4)
    lease.give_up()


def blame(spec):
    with pytest.raises(Unfit) as caught:
        lease.probe(spec)
    return caught.value.blame


def test_each_job_gets_gpus_that_no_other_job_or_person_has(smi):
    smi.show(used={1: 3, 3: 28000}, processes={3: 4000})
    assert [gpu.number for gpu in lease.probe(ONE)] == ["2"]
    assert blame(ONE._replace(gpus=3)) == messages.GPUS_TAKEN
    two = ONE._replace(gpus=2)  # which the attempt at three has left unlocked
    assert lease.environment(two, lease.probe(two))["CUDA_VISIBLE_DEVICES"] == ",".join(smi.ids[:2])


def test_node_is_unfit_only_if_too_few_gpus_work(smi):
    smi.show(errors={3: 2})
    assert blame(ONE._replace(gpus=4)) == messages.HOST_UNFIT
    assert [gpu.number for gpu in lease.probe(ONE)] == ["2"]
    smi.show()
    assert blame(ONE._replace(gpus=5)) == messages.HOST_UNFIT
    smi.fail(GPU_IS_LOST)
    assert blame(ONE) == messages.HOST_UNFIT


def test_variable_that_the_site_sets_decides(smi, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", smi.ids[1])
    assert lease.environment(ONE, lease.probe(ONE)) == {"RUNNERD_GPUS": smi.ids[1]}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(SettingError, match="granted none"):
        lease.probe(ONE)


@pytest.mark.parametrize("profile", [HTCONDOR, messages.SchedulerProfile("A plug-in")])
def test_agent_does_not_choose_under_a_scheduler_that_may_have_chosen(smi, profile):
    with pytest.raises(SettingError, match="granted none"):
        lease.probe(ONE._replace(scheduler=profile))


def test_job_that_asked_for_no_gpu_sees_none(smi):
    spec = ONE._replace(gpus=0, hide_gpus=False)
    assert lease.environment(spec, lease.probe(spec))["CUDA_VISIBLE_DEVICES"] == ""


def test_job_of_several_nodes_has_no_variable_that_is_wrong_on_the_others(smi):
    spec = ONE._replace(gpus=4, nodes=2)
    assert list(lease.environment(spec, lease.probe(spec))) == ["RUNNERD_GPUS"]


def test_job_is_not_run_on_gpus_that_may_be_anothers(smi):
    with pytest.raises(SettingError) as with_several_nodes:
        lease.probe(ONE._replace(nodes=2))
    (smi.directory / "nvidia-smi").unlink()
    with pytest.raises(SettingError) as without_tool:
        lease.probe(ONE)
    assert with_several_nodes.value.code == without_tool.value.code == "gpus-not-named"
