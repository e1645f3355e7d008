"""Jobs on several nodes at the centre, with and without a container."""

import tomllib
from pathlib import Path

import pytest
import yaml

from runnerd.standin.world import Step
from tests.check.helpers import flat
from tests.testbed import gpu_tools, parts
from tests.testbed.centre import NODES
from tests.testbed.mpi import survives_init_crash

EXAMPLE = Path(__file__).parents[3] / "examples/mpi"
RANKS = ["rank 0 of 4 on n1", "rank 1 of 4 on n1", "rank 2 of 4 on n2", "rank 3 of 4 on n2"]
TWO_BY_TWO = ["a100/nodes=2/tasks=2"]


@pytest.fixture
def site(centre, centre_site):
    """The centre, with the example's pool, and without the files that other tests have left."""
    for node in NODES:
        centre.admin("rm -rf /tmp/runnerd-* /dev/shm/runnerd-*", on=node)
    pool = tomllib.loads((EXAMPLE / "config.toml").read_text())["pools"]["a100"]
    centre_site.gpu = pool | {"container": centre_site.gpu["container"]}
    return centre_site


def unconfined(site):
    site.gpu |= {"container": None, "allow_unconfined": True}


def example_job():
    """The example's label and steps. Writing its program stands in for the check-out."""
    (job,) = yaml.safe_load((EXAMPLE / "workflow.yml").read_text())["jobs"].values()
    check_out = f"cat >ranks.c <<'END'\n{(EXAMPLE / 'ranks.c').read_text()}END"
    return [job["runs-on"]], [step.get("run", check_out) for step in job["steps"]]


def printed(job):
    """The lines of a job's log, without their times."""
    return [line.partition(" ")[2] for line in job.log.splitlines()]


def left_on_nodes(centre, nodes=NODES):
    """The files and processes that jobs have on these nodes."""
    files = "find /tmp /dev/shm -maxdepth 1 -name 'runnerd-*'"
    script = f"{files}; ps --no-headers --user {centre.user} -o args || true"
    return [line for node in nodes for line in centre.admin(script, on=node).splitlines()]


UNCONFINED = """
echo "nodes: $RUNNERD_NODES"
echo mpirun: $(mpirun ./ranks | sort)
echo here >"$HOME/note"
srun bash -ec 'test -O "$TMPDIR" -a -f "$GITHUB_WORKSPACE/ranks"; touch "$TMPDIR/x"; cat ~/note'
"""


@survives_init_crash
async def test_example_runs_on_two_nodes_without_a_container(runnerd, centre, site, tmp_path):
    unconfined(site)
    site.backend["scratch_dir"] = tmp_path / "a space"  # so that every node needs a link to it
    await site.start()
    labels, steps = example_job()
    job = runnerd.queue(*steps, UNCONFINED, labels=labels)
    await site.finish(job)

    lines = printed(job)
    assert [line for line in lines if line.startswith("rank ")] == [f"{r}: ok" for r in RANKS]
    assert "mpirun: " + " ".join(f"{rank}: ok" for rank in RANKS) in lines
    assert ("nodes: n1,n2" in lines, lines.count("here")) == (True, 4)
    assert "runnerd: nodes n1,n2; Slurm job" in job.log
    assert not left_on_nodes(centre)


# Each line that starts with "=" is checked.
CONFINED = r"""
echo = plain: $(srun ./ranks | grep -c 'of 4 on.*ok')
mkdir "sub dir"; cd "sub dir"; greet() { echo "$GREETING"; }; export -f greet
cat >task <<'END'
echo $$ >/dev/shm/$SLURM_PROCID
peer=/dev/shm/$((SLURM_PROCID ^ 1))
until [ -s $peer ]; do sleep 0.05; done
(( ($(<$peer) - $$) ** 2 > 100 ** 2 )) || echo "= its peer could have got the same process id"
read -r line
hidden=yes
for path in "$ACCOUNT_HOME" /run/munge /var/spool/slurmd/cred_state; do
    [ ! -e "$path" ] || hidden=$path
done
[ -d "$PMIX_SERVER_TMPDIR" -a ! -w "$PMIX_SERVER_TMPDIR" ] || hidden="no PMIx"
echo "= $SLURM_PROCID on $(hostname): $(greet) in ${PWD##*/}, $line, $1, hidden $hidden," \
    "GPUs $CUDA_VISIBLE_DEVICES, shm" $(ls /dev/shm) "$(</data/file)"
END
# srun, the engine and the loader would each act on one of these, if they got the step's variables.
echo input | GREETING='$(hello)' SLURM_TASK_PROLOG=$PWD/task SLURM_NTASKS=1 \
    APPTAINER_BIND=$ACCOUNT_HOME PYTHONHOME=/none srun --gpus-per-task=1 -c 1 bash task "a b"

srun -N1 -n1 -w n2 -l bash -c 'echo out; echo err >&2; exit 7' >out 2>err || echo = status $?
echo = $(<out), $(head -1 err)
srun --task-prolog=./task true 2>err || echo = $(cut -d';' -f1 err)
mpirun -n 1 hostname >out 2>err; echo = mpirun on $(<out), $(grep -c 'use srun' err)
"""
# A signal that is passed on. Then three at once: one is ended, one killed, one outlives the job.
CANCELLED = r"""
srun -N1 -n2 bash -c 'trap "exit 0" USR1; touch usr$SLURM_PROCID; while :; do sleep 0.1; done' &
until [ -e usr0 -a -e usr1 ]; do sleep 0.05; done
kill -USR1 $!; wait $! && echo = both tasks caught USR1
hold='exec 9>$0.lock; flock 9; touch $0; sleep 600'
for name in term kill left; do
    srun --overlap -N1 -n1 -r1 bash -c "$hold" $name >/dev/null 2>&1 &
    declare $name=$!
done
until [ -e term -a -e kill -a -e left ]; do sleep 0.05; done
kill -TERM $term; wait $term || echo = ended with $(($? > 128))
kill -KILL $kill
flock term.lock flock kill.lock echo = both are gone
flock --nonblock left.lock true || echo = the third runs
"""


@survives_init_crash
async def test_example_and_any_srun_run_on_two_nodes_in_the_jobs_image(
    runnerd, centre, site, tmp_path
):
    (data := tmp_path / "data").mkdir()
    (data / "file").write_text("mounted")
    # This image has an srun of its own, which cannot reach Slurm from there.
    site.gpu["container"]["image"] = parts.installed("debian13/installed").parent
    site.gpu |= {"mounts": [f"{data}:/data:ro"], "env": {"ACCOUNT_HOME": centre.home}}
    await site.start()
    labels, steps = example_job()
    job = runnerd.queue(*steps, CONFINED, CANCELLED, labels=labels)
    await site.finish(job)

    lines = printed(job)
    assert [line for line in lines if line.startswith("rank ")] == [f"{r}: ok" for r in RANKS]
    same = "$(hello) in sub dir, input, a b, hidden yes, GPUs 0"
    assert sorted(line[2:] for line in lines if line.startswith("= ")) == [
        f"0 on n1: {same}, shm 0 1 mounted",
        "0: out, 0: err",
        f"1 on n1: {same}, shm 0 1 mounted",
        f"2 on n2: {same}, shm 2 3 mounted",
        f"3 on n2: {same}, shm 2 3 mounted",
        "both are gone",
        "both tasks caught USR1",
        "ended with 1",
        "mpirun on n1, 1",
        "plain: 4",
        "srun: error: runnerd: --task-prolog is not allowed in a container",
        "status 7",
        "the third runs",
    ], job.log
    assert "; use srun to run on all nodes" in job.log
    assert not left_on_nodes(centre)


async def test_job_that_loses_its_second_node_is_rerun_and_leaves_nothing(
    runnerd, centre, site, gate
):
    site.gpu |= {"rerun_preempted": 1, "mounts": [gate.directory]}
    site.gpu["container"]["engine"] = "singularity"
    site.backend["prologue"] += f"; PATH={parts.installed('singularity/bin')}:$PATH"
    await site.start()
    task = f"[ $SLURMD_NODENAME = n1 ] || {{ {gate.step}; }}"
    first = runnerd.queue(Step('srun bash -c "$TASK"', env={"TASK": task}), labels=TWO_BY_TWO)
    await runnerd.until(lambda: gate.reached() and runnerd.holds_a_step())
    # The node falls silent first, as when it has lost power, and Slurm notices later.
    its_own = "$(ps --no-headers -C slurmd,slurmstepd -o pid; pgrep --uid " + centre.user + ")"
    centre.admin(f"kill -KILL {its_own} || true", on="n2")
    centre.admin("scontrol update NodeName=n2 State=DOWN Reason=power")
    try:
        await runnerd.until(lambda: runnerd.endings("allocation"))
        await runnerd.until(lambda: not left_on_nodes(centre, ["n1"]))
    finally:
        centre.admin("slurmd -c", on="n2")
        centre.machines.attempt("login", "scontrol", "update", "NodeName=n2", "State=RESUME")
    assert "NODE_FAIL" in runnerd.endings("allocation")[0]
    assert "runnerd: Slurm ended this job because one of its nodes failed" in first.log

    gate.open()
    if not first.conclusion:
        runnerd.world.complete(first, "failure")  # as GitHub does, after about ten minutes
    await runnerd.until(lambda: first.run.attempt == 2)
    await site.finish(*first.run.jobs)
    assert runnerd.endings("runner")[0].startswith("its job was lost: Slurm ended it as NODE_FAIL")
    assert not left_on_nodes(centre)  # the next allocation on n2 has cleaned up there


async def test_every_node_is_tested_before_a_runner_registers(runnerd, centre, site, tmp_path):
    tool = gpu_tools.NvidiaSmi(tmp_path / "tools", 2)
    site.backend["prologue"] += f"; export PATH={tool.directory}:$PATH OWN=/tmp/own"
    site.backend["python"] = parts.installed("python36/bin/python3")
    site.gpu |= {"nodes": 2, "limits": None}
    site.gpu["slurm"]["args"] = ["--ntasks-per-node=2", "--gpus-per-task=1"]
    site.gpu["container"]["gpu"] = "none"
    local = site.backend | {"scratch_dir": "$OWN", "work_dir": tmp_path / "work"}
    pools = {"a100": site.gpu, "local": site.gpu | {"backend": "local", "labels": ["local"]}}
    runnerd.configure(backends={"cluster": site.backend, "local": local}, pools=pools)
    _, out, _ = await runnerd.command("check", "--launch")
    centre.admin("rm -r /tmp/own", on="n1")
    for expected in (
        "ok node n2 is ready too, with GPU 0 (NVIDIA H200), GPU 1 (NVIDIA H200)",
        "ok a job starts its image on every node",
        "FAIL backends.local.scratch_dir: on n1: on the job's node n2: the workspace in /tmp/own "
        "cannot be seen there Fix: set scratch_dir to a directory that all nodes share",
    ):
        assert expected in flat(out), out

    tool.fail(f"[ $SLURMD_NODENAME = n1 ] || {{ {gpu_tools.GPU_IS_LOST}; }}")
    await site.start()
    runnerd.queue(labels=["a100"])
    (quarantined,) = await runnerd.until(lambda: runnerd.status("hosts"))
    assert quarantined["name"] == "n2"
    assert not runnerd.calls("POST", "generate-jitconfig")
