"""A real Slurm cluster of three nodes, all on this machine, with made-up GPUs."""

import contextlib
import getpass
import os
import signal
import socket
import subprocess

from tests.testbed.parts import SLURM_PATH, SYSTEM_PATH, free_port, program, run, server, wait_for

# For every test cluster: nodes may claim more than this machine has, and jobs start at once.
COMMON_CONF = """
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=512
SlurmdParameters=config_overrides
GresTypes=gpu,nvme
ReturnToService=2
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0,bf_interval=1
"""
_NODES = {
    "nvidia": "Gres=gpu:a100:4,nvme:100 Features=nvidia",
    "amd": "Gres=gpu:mi250x:8 Features=amd",
    "plain": "",
}


class Queue:
    """What tests do with any cluster. A subclass is called with a command to run as its user."""

    def allocations(self, fields="%j", states="PENDING,RUNNING,COMPLETING,CONFIGURING"):
        return self("squeue", "--noheader", f"--states={states}", f"--format={fields}").splitlines()

    def drain(self):
        self("scancel", f"--user={getpass.getuser()}")
        wait_for(lambda: not self.allocations(), "the cluster to drain")

    def reopen_partitions(self):
        """Bring up every partition that a test took down, as the next test shares the cluster."""
        for line in self("sinfo", "--noheader", "--all", "--format=%R %a").splitlines():
            name, availability = line.split()
            if availability != "up":
                self.set_partition(name, "UP")


class Cluster(Queue):
    def __init__(self, directory):
        self.conf = directory / "slurm.conf"
        self.env = {"PATH": SYSTEM_PATH, "SLURM_CONF": str(self.conf)}

    def __call__(self, *argv):
        return run(*argv, env=self.env)

    def prologue(self, programs):
        """A backend's prologue that finds this cluster, and puts that directory on PATH."""
        return f"export SLURM_CONF={self.conf} PATH={programs}:{SLURM_PATH}$PATH"

    def set_partition(self, name, state):
        self("scontrol", "update", f"PartitionName={name}", f"State={state}")

    def resume_node(self, name):
        """Slurm refuses this if the node has come back by itself, which is as good."""
        argv = ["scontrol", "update", f"NodeName={name}", "State=RESUME"]
        subprocess.run(argv, env=self.env, capture_output=True, timeout=60)

    def reset(self):
        self.controller.send_signal(signal.SIGCONT)
        self.drain()
        self.reopen_partitions()

    def is_idle(self):
        argv = ["sinfo", "--noheader", "--format=%T"]
        return subprocess.run(argv, env=self.env, capture_output=True).stdout.split() == [b"idle"]


@contextlib.contextmanager
def running(directory):
    munged, slurmctld, slurmd = map(program, ("munged", "slurmctld", "slurmd"))
    cluster = Cluster(directory)
    _configure(directory)
    log = directory / "servers.log"
    with contextlib.ExitStack() as stack:
        munge = [munged, "--foreground", "--force", "--origin=127.0.0.1"]
        munge += [f"--socket={directory}/munge.sock", f"--key-file={directory}/munge.key"]
        munge += [f"--pid-file={directory}/munge.pid", f"--seed-file={directory}/munge.seed"]
        stack.enter_context(server(munge, log))
        wait_for((directory / "munge.sock").exists, "munged")
        cluster.controller = stack.enter_context(server([slurmctld, "-D", "-c"], log, cluster.env))
        for node in _NODES:
            stack.enter_context(server([slurmd, "-D", "-c", "-N", node], log, cluster.env))
        wait_for(cluster.is_idle, f"idle nodes; see {log}")
        yield cluster


def _configure(directory):
    for name in ("state", "spool", "dev"):
        (directory / name).mkdir()
    (directory / "munge.key").touch(0o600)
    (directory / "munge.key").write_bytes(os.urandom(128))
    # Slurm sets *_VISIBLE_DEVICES only for files that are devices.
    for name in [*(f"nv{n}" for n in range(4)), *(f"amd{n}" for n in range(8))]:
        (directory / "dev" / name).symlink_to("/dev/null")
    (directory / "gres.conf").write_text(f"""
AutoDetect=off
NodeName=nvidia Name=gpu Type=a100 File={directory}/dev/nv[0-3] Flags=nvidia_gpu_env
NodeName=amd Name=gpu Type=mi250x File={directory}/dev/amd[0-7] Flags=amd_gpu_env
NodeName=nvidia Name=nvme Count=100 Flags=CountOnly
""")
    # Later versions want cgroups, which a plain user cannot have, and 22.05 lacks this setting.
    if not run(program("slurmd"), "-V").split()[1].startswith("22."):
        (directory / "cgroup.conf").write_text("CgroupPlugin=disabled\n")
    host, user = socket.gethostname().split(".")[0], getpass.getuser()
    nodes = "\n".join(
        f"NodeName={name} NodeHostname={host} NodeAddr=127.0.0.1 Port={free_port()} {gres}"
        for name, gres in _NODES.items()
    )
    (directory / "slurm.conf").write_text(f"""
ClusterName=testbed
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={free_port()}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={directory}/munge.sock
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool/%n
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
{COMMON_CONF}
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=DEFAULT CPUs=32 RealMemory=64000
{nodes}
PartitionName=gpu Nodes=nvidia,amd Default=YES MaxTime=1-00:00:00 PriorityTier=10 PreemptMode=OFF
PartitionName=preempt Nodes=nvidia,amd MaxTime=1-00:00:00 PriorityTier=1 PreemptMode=REQUEUE
PartitionName=cpu Nodes=plain MaxTime=1-00:00:00
PartitionName=short Nodes=plain MaxTime=00:30:00
PartitionName=maxmem Nodes=nvidia MaxTime=1-00:00:00 MaxMemPerCPU=2000 PriorityTier=10
""")
