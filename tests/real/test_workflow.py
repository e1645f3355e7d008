"""A realistic workflow at a computing centre, with GitHub's real runner."""

import re

import pytest

from runnerd.standin.world import Step
from tests.agent_clock import AgentClock
from tests.harness import REPOSITORY
from tests.real.site import A100
from tests.real.slurm.test_centre import MPI_PROGRAM
from tests.testbed import parts
from tests.testbed.centre import CUDA_HOME, NODES
from tests.testbed.mpi import survives_init_crash

# With -g and an absolute path, ccache hits only if the second build has the first one's paths.
CHECK_OUT = """
echo "$PATH" >path
echo 'int main(void) { return 0; }' >solver.c
printf '%s\\n' "build/solver: build/solver.o; gcc -o \\$@ \\$<" \\
    "build/solver.o: $PWD/solver.c; mkdir -p build; ccache gcc -g -c -o \\$@ \\$<" >Makefile
"""
BUILD = "ccache --zero-stats; make; ccache --print-stats | grep -E '^(direct_cache_hit|cache_miss)'"
# What PyTorch's DataLoader needs: workers, sockets in TMPDIR, shared memory and a user's name.
WORKERS = """
import getpass, multiprocessing, multiprocessing.shared_memory
batch = multiprocessing.shared_memory.SharedMemory(create=True, size=100 << 20)
batch.buf[:] = bytes(100 << 20)
with multiprocessing.Manager() as manager, multiprocessing.Pool(2) as workers:
    print("squares", manager.list(workers.map(abs, [-1, -4])), "for", getpass.getuser())
batch.unlink()
"""
MODULES = """
echo "from the prologue: $CUDA_HOME $(nvcc)"
echo '#include <cuda.h>' | gcc -E - >/dev/null
module unload cuda; test -z "$CUDA_HOME"
module load cuda; nvcc
"""
MPI = f"""
cat >ranks.c <<'END'{MPI_PROGRAM}END
mpicc -o ranks ranks.c
echo "plain srun:" $(srun hostname | sort)
echo "srun:" $(srun --mpi=pmix ./ranks | sort)
echo "mpirun:" $(mpirun ./ranks | sort)
"""


def unconfined(site):
    site.gpu |= {"container": None, "allow_unconfined": True}


@pytest.mark.parametrize("where", ["no container", "apptainer"])
@survives_init_crash
async def test_workflow_builds_tests_and_hands_its_build_tree_on(
    runnerd, centre, centre_site, tmp_path, where
):
    (project := tmp_path / "project").mkdir()
    site, on_the_node = centre_site, []
    site.backend["prologue"] += f"; module load cuda; export PROJECT={project}"
    site.gpu["slurm"] |= {"cpus": 2, "memory": "2G", "args": ["--nodes=2", "--ntasks-per-node=2"]}
    site.gpu["env"] = {"CCACHE_DIR": project / "ccache"}
    if where == "apptainer":
        image = parts.installed("debian13/installed").parent
        site.gpu["container"] |= {"image": image, "args": ["--bind", "$PROJECT"]}
    else:
        unconfined(site)
        on_the_node = [MODULES, MPI]
    await site.start()

    run = runnerd.world.start_run(REPOSITORY)
    workers = Step(WORKERS, inputs={"shell": "python3 {0}"})
    upload = f"tar --format=posix -cf {project}/tree.tar ."
    build = runnerd.world.queue(run, "build", A100, CHECK_OUT, BUILD, workers, *on_the_node, upload)
    download = f"tar -xf {project}/tree.tar; make --question; build/solver; rm -r build"
    download += '; test "$(<path)" = "$PATH"'
    test = runnerd.world.queue(run, "test", A100, download, BUILD, needs=build)
    await runnerd.until(lambda: test.conclusion or build.conclusion == "failure", timeout=400)
    assert build.conclusion == "success", build.log
    await site.finish(test)

    assert "cache_miss\t1" in build.log
    assert "direct_cache_hit\t1" in test.log
    assert f"squares [1, 4] for {centre.user}" in build.log
    if on_the_node:
        ranks = "n1 of 4 n1 of 4 n2 of 4 n2 of 4"
        assert f"from the prologue: {CUDA_HOME} nvcc 12.4" in build.log
        assert "plain srun: n1 n1 n2 n2" in build.log
        assert f" srun: {ranks}" in build.log, build.log
        assert f" mpirun: {ranks}" in build.log
        assert not any("runnerd-job" in centre.admin("ls /tmp", on=node) for node in NODES)


async def test_job_has_a_batch_scripts_variables_and_the_nodes_own_limits(
    runnerd, centre, centre_site, tmp_path
):
    show = "env | grep -E '^(SLURM|CUDA|XDG|DBUS|SSH|DOTNET|LC_)' >{0}; ulimit -Sl >>{0}"
    options = ["--nodelist=n1", "--ntasks=2", "--cpus-per-task=3", "--gres=gpu:a100:1"]
    centre.batch(show.format(tmp_path / "by_hand"), *options)
    unconfined(centre_site)
    centre_site.gpu["slurm"] |= {"cpus": 3, "args": options[:2]}
    centre_site.backend["prologue"] += (
        "; [[ $SLURM_JOB_ID ]] || { ulimit -Sl 64; export XDG_RUNTIME_DIR=/run/user/login; }"
    )
    await centre_site.start()
    job = runnerd.queue(show.format(tmp_path / "ours"), "srun echo x", labels=A100)
    await centre_site.finish(job)

    def read(name):
        own = r"SLURM_(JOB_?ID|JOB_NAME|JOB_\w+_TIME|TASK_PID|SUBMIT_DIR)="
        lines = (tmp_path / name).read_text().splitlines()
        return {re.sub(f"({own}).*", r"\1", line) for line in lines if "PROPAGATE" not in line}

    assert read("ours") == read("by_hand")
    assert {"SLURM_NTASKS=2", "SLURM_PROCID=0", "SLURM_JOB_NODELIST=n1"} < read("ours")


async def test_container_has_slurms_variables_but_none_of_the_prologues(runnerd, centre_site):
    centre_site.backend["prologue"] += "; module load cuda"
    centre_site.gpu["env"] = {"SLURM_JOB_NAME": "bash"}
    await centre_site.start()
    names = "SLURM_NTASKS SLURM_PROCID SLURM_LOCALID SLURM_JOB_NAME SLURM_SUBMIT_DIR CUDA_HOME"
    job = runnerd.queue(
        f'for name in {names}; do echo -n "[${{!name}}]"; done',
        'test -n "$SLURM_JOB_NODELIST" -a -z "$DOTNET_SYSTEM_GLOBALIZATION_INVARIANT"',
        labels=A100,
    )
    await centre_site.finish(job)
    assert "[1][0][0][bash][][]" in job.log


async def test_module_is_defined_where_suse_and_cray_define_it(runnerd, centre, centre_site):
    centre.admin("mv /etc/profile.d/lmod.sh /etc/bash.bashrc.local")
    try:
        unconfined(centre_site)
        centre_site.backend["prologue"] += "; module load cuda"
        await centre_site.start()
        await centre_site.finish(runnerd.queue("nvcc; module list", labels=A100))
    finally:
        centre.admin("mv /etc/bash.bashrc.local /etc/profile.d/lmod.sh")


async def test_sites_slurm_defaults_reach_a_job_without_a_prologue(runnerd, centre, centre_site):
    centre.admin("echo 'export SLURM_MPI_TYPE=pmix' >/etc/profile.d/site.sh")
    try:
        unconfined(centre_site)
        del centre_site.backend["prologue"]
        await centre_site.start()
        await centre_site.finish(runnerd.queue('test "$SLURM_MPI_TYPE" = pmix', labels=A100))
    finally:
        centre.admin("rm /etc/profile.d/site.sh")


async def test_scratch_dir_and_mounts_take_the_nodes_own_variables(runnerd, centre, centre_site):
    on_the_node = "export SLURM_TMPDIR=/var/tmp/$SLURM_JOB_ID; mkdir -p $SLURM_TMPDIR/data/set"
    centre_site.backend["prologue"] += f"; [[ ! $SLURM_JOB_ID ]] || {{ {on_the_node}; }}"
    centre_site.backend["scratch_dir"] = "$SLURM_TMPDIR"
    centre_site.backend["prologue"] += f"; export IMAGE={centre_site.gpu['container']['image']}"
    centre_site.gpu["container"]["image"] = "$IMAGE"
    centre_site.gpu["container"]["args"] = ["--bind=$SLURM_TMPDIR/data:/data:ro"]
    centre_site.cpu["container"]["args"] = ["--bind=$SLURM_TMPDIR:/data"]
    await centre_site.start()
    job = runnerd.queue("test -d /data/set", labels=A100)
    await centre_site.finish(job)
    runnerd.queue(labels=centre_site.cpu["labels"])
    await runnerd.until(lambda: "contains other jobs' workspaces" in runnerd.log)


@pytest.mark.parametrize("ending", ["success", "cancelled", "job_timeout", "agent killed"])
async def test_what_a_job_submitted_is_cancelled_unless_it_ran_to_its_end(
    runnerd, centre, centre_site, gate, tmp_path, ending
):
    submit = "sbatch --begin=now+1hour --output=/dev/null --wrap=true --job-name="
    unconfined(centre_site)
    centre_site.gpu["slurm"]["args"] = ["--nodelist=n1"]
    if ending == "job_timeout":
        clock = AgentClock(tmp_path)
        centre_site.backend["python"] = clock.python
        centre_site.gpu["job_timeout"] = "1h"
    await centre_site.start()
    job = runnerd.queue(
        "sbatch --wait --output=/dev/null --wrap=true",  # over by the time that it is cancelled
        f"{submit}its --parsable; {submit}its --wait & {gate.step}",
        labels=A100,
    )
    await runnerd.until(lambda: centre.allocations().count("its") == 2)
    centre(*f"{submit}mine".split())

    if ending == "success":
        gate.open()
    elif ending == "cancelled":
        runnerd.world.cancel(job)
    elif ending == "job_timeout":
        clock.set_lead(3600)
        await runnerd.until(lambda: not centre_site.submitted("%T").count("RUNNING"))
        runnerd.world.complete(job, "failure")  # as GitHub does, if the runner could not say so
    elif ending == "agent killed":
        (ours,) = centre_site.submitted("%A")
        centre("scancel", "--batch", "--signal=KILL", ours)
        await runnerd.until(lambda: ours not in centre.allocations("%A"))
        runnerd.world.complete(job, "failure")
    await runnerd.nothing_left()
    if ending == "success":
        assert job.log.count("runnerd: this job's workspace and HOME are removed") == 1
    left = ["its", "its", "mine"] if ending == "success" else ["mine"]
    await runnerd.until(lambda: sorted(centre.allocations()) == left)

    if ending == "agent killed":  # the next agent on that node removes its TMPDIR
        await runnerd.finish(runnerd.queue(labels=A100))
    assert "runnerd-job" not in centre.admin("ls /tmp", on="n1")


async def test_step_that_a_job_left_running_does_not_reach_the_next_job(runnerd, centre_site, gate):
    unconfined(centre_site)
    centre_site.gpu |= {"reuse_timeout": "1s", "max_lifetime": "8h", "max_runners": 1}
    centre_site.gpu["slurm"]["args"] = ["--nodes=2"]  # the runner ends those on its own node
    await centre_site.start()
    runnerd.world.choose = lambda runner, jobs: jobs[0]
    first = runnerd.queue(
        f"""
        srun --nodes=1 --ntasks=1 --relative=1 \\
            bash -c 'touch {gate.directory}/reached; sleep 600' >/dev/null 2>&1 &
        until [ -e {gate.directory}/reached ]; do sleep 0.05; done
        srun="$! $(pgrep --parent $!)"  # the second would end the step if it saw the first die
        kill -STOP $srun; kill -KILL $srun
        """,
        labels=A100,
    )
    steps = 'squeue --steps --jobs="$SLURM_JOB_ID" --format=%j'
    second = runnerd.queue(f'names=$({steps}); ! grep -x bash <<<"$names"', labels=A100)
    await centre_site.finish(first, second)
    assert len(centre_site.submitted()) == 1
