"""A computing centre: Slurm 24.11 with accounting and cgroups, Lmod and Open MPI, on Debian 13.

Use the fixture `centre`, or in tests/real the fixture `centre_site`, which is like `site`:

    async def test_job_has_a_gpu(runnerd, centre, centre_site):
        centre_site.gpu["slurm"] |= {"qos": "short", "cpus": 2}
        del centre_site.gpu["container"]
        centre_site.backend["prologue"] += "; module load cuda"
        await centre_site.start()  # runnerd runs here, and logs in to the login node over SSH
        job = runnerd.queue("nvcc", labels=centre_site.gpu["labels"])
        await centre_site.finish(job)

    centre("sacct", "--noheader")  # the stdout of a command of the user's, on the login node
    centre.attempt("sbatch", "--qos=gpu_deny", "--wrap=true")  # its status, stdout and stderr
    centre.batch("srun hostname", "--nodes=2")  # the output of a batch script, once it has ended
    centre.admin("sacctmgr -i modify qos short set MaxWall=5")  # bash as root; undo it afterwards
    centre.admin("ls /tmp", on="n1")
    centre.forward(port)  # lets every machine reach that port of the tests' loopback
    centre.forward(port, "login")  # lets only the login node reach it

The machines are login, n1 and n2. Each has its own processes, network, host name, /tmp, /var/tmp
and /dev/shm. They share all else, including the home directory and pytest's temporary directories,
so `tmp_path` and `gate` work. Process ids differ between a machine and the tests.

Each node has 16 CPUs, 64000 MB, gpu:a100:4 and nvme:100. The GPUs are /dev/nvidia[0-3], which have
no driver: opening one gives ENXIO if the job was granted it, and EPERM if not. The partitions are
in `SLURM_CONF`, and the accounts and QOSes in `ACCOUNTS` and `QOSES`.
"""

import contextlib

from tests.testbed import machines
from tests.testbed.login import Login
from tests.testbed.parts import wait_for
from tests.testbed.slurm import COMMON_CONF, Queue

ADDRESSES = {"login": "10.77.0.1", "n1": "10.77.0.11", "n2": "10.77.0.12"}
NODES = ("n1", "n2")
CUDA_HOME = "/opt/cuda"

# The user belongs to each, and the first is the default.
ACCOUNTS = {
    "project_123": "",
    "spent": "GrpTRESMins=billing=1",
    "one_job": "MaxSubmitJobs=1",
    "no_jobs": "MaxSubmitJobs=0",
}
# A job over one of these limits stays pending. Each QOS has a twin with DenyOnLimit, such as
# gpu_deny, under which sbatch refuses the job. The user may also use `normal`, but not `staff`.
QOSES = {
    "gpu": "MinTRESPerJob=gres/gpu=1",
    "budget": "GrpTRESMins=billing=1",
    "short": "MaxWall=00:10:00",
    "single": "MaxSubmitJobsPerUser=1",
}

SLURM_CONF = f"""
ClusterName=centre
SlurmctldHost=login
SlurmUser=root
StateSaveLocation=/var/spool/slurmctld
SlurmdSpoolDir=/var/spool/slurmd
SlurmctldLogFile=/run/slurm.log
SlurmdLogFile=/run/slurm.log
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
{COMMON_CONF}
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=login
AccountingStorageTRES=gres/gpu
AccountingStorageEnforce=associations,limits,qos,safe
PriorityType=priority/multifactor
NodeName=n[1-2] CPUs=16 RealMemory=64000 Gres=gpu:a100:4,nvme:100 Features=nvidia
PartitionName=DEFAULT Nodes=n[1-2] MaxTime=1-00:00:00
PartitionName=gpu Default=YES
PartitionName=cpu
PartitionName=short MaxTime=00:30:00
PartitionName=maxmem MaxMemPerCPU=2000
"""
_FILES = {
    "/etc/slurm/slurm.conf": SLURM_CONF,
    # Cores are not confined, because a node claims more of them than this machine has.
    "/etc/slurm/cgroup.conf": "CgroupPlugin=cgroup/v1\nConstrainDevices=yes\n",
    "/etc/slurm/gres.conf": """
AutoDetect=off
Name=gpu Type=a100 File=/dev/nvidia[0-3] Flags=nvidia_gpu_env
Name=nvme Count=100 Flags=CountOnly
""",
    # For the same reason, ranks are not bound to cores, and yield while they wait.
    "/etc/openmpi/openmpi-mca-params.conf": """
hwloc_base_binding_policy = none
rmaps_base_mapping_policy = slot
mpi_yield_when_idle = 1
pml = ob1
btl = self,sm,tcp
""",
    "/etc/lmod/modules/cuda/12.4.lua": f"""
setenv("CUDA_HOME", "{CUDA_HOME}")
prepend_path("PATH", "{CUDA_HOME}/bin")
prepend_path("CPATH", "{CUDA_HOME}/include")
""",
    f"{CUDA_HOME}/include/cuda.h": "#define CUDA_VERSION 12040\n",
}
_SLURMDBD_CONF = """
DbdHost=login
SlurmUser=root
LogFile=/run/slurm.log
StorageType=accounting_storage/mysql
StorageUser=root
"""


class Centre(Login, Queue):
    def batch(self, script, *options):
        """Submits a script for `bash -e` from a login shell, and returns its output."""
        file, log = self.home / "batch.sh", self.home / "batch.log"
        file.write_text(f"#!/bin/bash -e\n{script}\n")
        sbatch = ["sbatch", "--parsable", f"--output={log}", *options, file]
        job = self("bash", "-lc", '"$@"', "bash", *sbatch).strip()
        wait_for(lambda: job not in self.allocations("%A"), f"Slurm job {job} to end", 120)
        assert f"{job} COMPLETED" in self.allocations("%A %T", "all"), log.read_text()
        return log.read_text()

    def logs(self):
        """The last lines that Slurm's servers logged, on each machine."""
        tail = ("tail", "--lines=30", "/run/slurm.log")
        return "".join(f"{name}:\n{self.machines.attempt(name, *tail)[1]}" for name in ADDRESSES)

    def set_partition(self, name, state):
        self.admin(f"scontrol update PartitionName={name} State={state}")

    def reset(self):
        self.machines.stop_forwarding()
        self.drain()
        self.reopen_partitions()


@contextlib.contextmanager
def running(directory, shared):
    """`directory` is for the centre's own files, and lies in the directory that it shares."""
    with machines.booted(ADDRESSES, [shared]) as booted:
        centre = Centre(booted, directory)
        _install(centre)
        try:
            _start_controller(centre)
            _add_accounts(centre)
            _start_nodes(centre)
        except AssertionError as error:
            error.add_note(centre.logs())
            raise
        centre.start_sshd()
        yield centre


def _install(centre):
    for path, text in _FILES.items():
        centre.machines.write("login", path, text)
    centre.machines.write("login", "/etc/slurm/slurmdbd.conf", _SLURMDBD_CONF, "600")
    centre.machines.write("login", f"{CUDA_HOME}/bin/nvcc", "#!/bin/sh\necho nvcc 12.4\n", "755")
    centre.add_user()
    for name in ADDRESSES:
        centre.admin("install -d -o munge /run/munge; runuser -u munge -- munged --force", on=name)


def _start_controller(centre):
    def succeeds(*argv):
        return centre.machines.attempt("login", *argv)[0] == 0

    centre.admin("""
        mkdir /run/mysqld
        options='--no-defaults --user=root --datadir=/var/spool/db --innodb-log-file-size=8M'
        mariadb-install-db $options --skip-test-db
        setsid --fork mariadbd $options --skip-networking
    """)
    # slurmdbd could create the database, but with MariaDB 11.8.9's client it then fails.
    wait_for(lambda: succeeds("mariadb", "--execute=create database slurm_acct_db"), "MariaDB")
    centre.admin("slurmdbd")
    wait_for(lambda: succeeds("sacctmgr", "list", "cluster"), "slurmdbd")

    centre.admin("sacctmgr -i add cluster centre; slurmctld -c")
    # A limit can name gres/gpu only after that.
    wait_for(lambda: "gpu" in centre.admin("sacctmgr list tres"), "slurmctld to register")


def _add_accounts(centre):
    qoses = QOSES | {f"{name}_deny": f"{limit} Flags=DenyOnLimit" for name, limit in QOSES.items()}
    commands = [
        "add qos staff",
        *(f"add qos {name} {limit}" for name, limit in qoses.items()),
        *(f"add account {name} {limit}" for name, limit in ACCOUNTS.items()),
        f"add user {centre.user} Account={','.join(ACCOUNTS)} DefaultAccount=project_123 "
        f"QOS=normal,{','.join(qoses)} DefaultQOS=normal",
    ]
    centre.admin("\n".join(f"sacctmgr -i {command}" for command in commands))


def _start_nodes(centre):
    for node in NODES:
        # Linux keeps major number 60 for local use, so no driver has it.
        centre.admin("for n in 0 1 2 3; do mknod -m 666 /dev/nvidia$n c 60 $n; done", on=node)
        centre.admin("mkdir /var/spool/slurmd; slurmd -c", on=node)
    wait_for(lambda: centre("sinfo", "--noheader", "--format=%T") == "idle\n", "idle nodes")
    wait_for(lambda: centre.attempt("sbatch", "--test-only", "--wrap=true")[0] == 0, "the accounts")
