"""The centre behaves as one does for its users, and runnerd's main job runs on both Slurms."""

import pytest

from tests.testbed.centre import CUDA_HOME
from tests.testbed.mpi import survives_init_crash
from tests.testbed.parts import wait_for

MPI_PROGRAM = r"""
#include <mpi.h>
#include <stdio.h>
int main() {
    char host[MPI_MAX_PROCESSOR_NAME];
    int length, ranks, one = 1;
    MPI_Init(NULL, NULL);
    MPI_Get_processor_name(host, &length);
    MPI_Allreduce(&one, &ranks, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("%s of %d\n", host, ranks);
    return MPI_Finalize();
}
"""


@pytest.mark.parametrize("name", ["site", "centre_site"])
async def test_main_job_runs_in_apptainer_with_a_gpu_on_old_and_new_slurm(runnerd, request, name):
    site = request.getfixturevalue(name)
    await site.start()
    job = runnerd.queue(
        "test -d /.singularity.d",
        'echo "gpu=[$CUDA_VISIBLE_DEVICES$ROCR_VISIBLE_DEVICES]"',
        labels=site.gpu["labels"],
    )
    await site.finish(job)
    assert "gpu=[0]" in job.log
    assert site.submitted("%a %T") == ["project_123 COMPLETED"]


@survives_init_crash
def test_batch_script_has_modules_and_mpi_across_nodes(centre):
    (centre.home / "ranks.c").write_text(MPI_PROGRAM)
    script = """
        module load cuda
        echo "$CUDA_HOME $CPATH $(nvcc)"
        mpicc -o ranks ranks.c
        srun --mpi=pmix ./ranks | sort
        mpirun ./ranks | sort
    """
    ranks = ["n1 of 4", "n1 of 4", "n2 of 4", "n2 of 4"]
    output = centre.batch(script, "--nodes=2", "--ntasks-per-node=2")
    assert output.splitlines() == [f"{CUDA_HOME} {CUDA_HOME}/include nvcc 12.4", *ranks, *ranks], (
        output
    )


def test_node_confines_a_jobs_devices_and_processes_and_has_its_own_tmp(centre):
    script = "cat /dev/nvidia[01] || true; touch /tmp/mark /dev/shm/mark; setsid --fork sleep 987"
    assert centre.batch(script, "--nodelist=n1", "--gres=gpu:1").splitlines() == [
        "cat: /dev/nvidia0: No such device or address",
        "cat: /dev/nvidia1: Operation not permitted",
    ]
    assert "sleep 987" not in centre.admin("ps -e -o args", on="n1")
    centre.admin("test ! -e /tmp/mark; test ! -e /dev/shm/mark", on="n2")
    centre.admin("rm /tmp/mark /dev/shm/mark", on="n1")


def test_accounting_refuses_or_holds_a_job_over_a_limit(centre):
    for option, refusal in {
        "--qos=gpu_deny": "QOSMinGRES",
        "--qos=budget_deny": "QOSGrpBillingMinutes",
        "--qos=short_deny": "QOSMaxWallDurationPerJobLimit",
        "--qos=staff": "Invalid qos specification",
        "--account=no_jobs": "AssocMaxSubmitJobLimit",
        "--account=unknown": "Invalid account",
    }.items():
        assert refusal in centre.attempt("sbatch", option, "--time=20", "--wrap=true")[2]

    for option in ("--qos=gpu", "--account=spent"):
        centre("sbatch", option, "--time=20", "--wrap=true")
    reasons = {"QOSMinGRES", "AssocGrpBillingMinutes"}
    wait_for(lambda: set(centre.allocations("%r")) == reasons, "Slurm to give its reasons")
