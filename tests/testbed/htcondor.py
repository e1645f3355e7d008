"""A real HTCondor 23.9 pool on Debian 13, started by root as at a site, with made-up GPUs.

Use the fixture `condor`. Its machines are like those of `centre.py`: login is the access point and
the central manager, and n1 and n2 run jobs. Each node has 8 CPUs, 16000 MB and the GPUs in `GPUS`.
They share pytest's temporary directories, but not /var/tmp.

    condor("condor_q")  # the stdout of a command of the user's, on the access point
    condor.jobs("JobStatus")  # an attribute of each job that has not ended
    condor.admin("condor_vacate n1")  # bash as root
"""

import contextlib

from tests.testbed import machines
from tests.testbed.login import Login
from tests.testbed.parts import installed, wait_for

ADDRESSES = {"login": "10.78.0.1", "n1": "10.78.0.11", "n2": "10.78.0.12"}
NODES = ("n1", "n2")
GPUS = [f"GPU-aaaa000{n}-1111-2222-3333-444444444444" for n in range(2)]

_CONFIG = f"""
CONDOR_HOST = {ADDRESSES["login"]}
NETWORK_INTERFACE = 10.78.0.*
ENABLE_IPV6 = false
LOCAL_CONFIG_DIR =
LOCAL_DIR = /var/spool/condor
LOG = $(LOCAL_DIR)
LOCK = $(LOCAL_DIR)
RUN = $(LOCAL_DIR)
SPOOL = $(LOCAL_DIR)/spool
EXECUTE = $(LOCAL_DIR)/execute
CONDOR_DEVELOPERS = NONE
CONDOR_DEVELOPERS_COLLECTOR = NONE
MAIL = /bin/true
UID_DOMAIN = test
TRUST_UID_DOMAIN = true
FILESYSTEM_DOMAIN = test
SEC_DEFAULT_AUTHENTICATION_METHODS = FS, CLAIMTOBE
SEC_CLIENT_AUTHENTICATION_METHODS = FS, CLAIMTOBE
SEC_READ_AUTHENTICATION_METHODS = FS, CLAIMTOBE
ALLOW_READ = *
ALLOW_WRITE = *
ALLOW_DAEMON = *
ALLOW_NEGOTIATOR = *
ALLOW_ADMINISTRATOR = *
BASE_CGROUP =
# By default a job gets a private /tmp too, which would hide pytest's directories.
MOUNT_UNDER_SCRATCH = /var/tmp

NUM_CPUS = 8
MEMORY = 16000
use feature : PartitionableSlot
# What `use feature : GPUs` sets. Its discovery shortens each UUID like this.
MACHINE_RESOURCE_GPUs = {" ".join(gpu[:12] for gpu in GPUS)}
ENVIRONMENT_FOR_AssignedGPUs = GPU_DEVICE_ORDINAL=/(CUDA|OCL)// CUDA_VISIBLE_DEVICES=/CUDA//
ENVIRONMENT_VALUE_FOR_UnAssignedGPUs = 10000
GPUs_DeviceName = "NVIDIA H200"
STARTD_ATTRS = GPUs_DeviceName

# So that the pool is up at once, and jobs start and are removed at once.
RUNBENCHMARKS = false
ENABLE_URL_TRANSFERS = false
DOCKER =
SINGULARITY =
STARTER_LIST = STARTER
NEGOTIATOR_INTERVAL = 3
NEGOTIATOR_CYCLE_DELAY = 1
NEGOTIATOR_MIN_INTERVAL = 1
SCHEDD_MIN_INTERVAL = 0
SCHEDD_INTERVAL = 3
UPDATE_INTERVAL = 3
PERIODIC_EXPR_INTERVAL = 2
STARTER_INITIAL_UPDATE_INTERVAL = 1
"""
_UNFINISHED = "(JobStatus != 3 && JobStatus != 4) || RemoteHost =!= undefined"


class Condor(Login):
    def jobs(self, attribute="JobBatchName", constraint=_UNFINISHED):
        return self("condor_q", "-constraint", constraint, "-af", attribute).splitlines()

    def signal(self, name, daemon, on="login"):
        """Sends a signal to one of the pool's daemons, such as "schedd", on that machine alone."""
        self.admin(f"kill -{name} $(pgrep --exact condor_{daemon})", on=on)

    def start_daemons(self, name):
        daemons = "STARTD" if name in NODES else "COLLECTOR,NEGOTIATOR,SCHEDD"
        self.admin("install -d -o condor /var/spool/condor/{,spool,execute}", on=name)
        self.admin(f"_CONDOR_DAEMON_LIST=MASTER,{daemons} condor_master", on=name)

    def is_up(self):
        slots = self.attempt("condor_status", "-af", "Machine")[1].split()
        return set(slots) == set(NODES) and self.attempt("condor_q")[0] == 0

    def reset(self):
        self.machines.stop_forwarding()
        self.signal("CONT", "schedd")
        self.attempt("condor_rm", "-all")
        wait_for(lambda: not self.jobs(), "the pool to drain")
        self.attempt("condor_rm", "-all", "-forcex")


@contextlib.contextmanager
def running(directory, shared):
    """`directory` is for the pool's own files, and lies in the directory that it shares."""
    installed("debian13/usr/sbin/condor_master")
    with machines.booted(ADDRESSES, [shared]) as booted:
        condor = Condor(booted, directory)
        condor.add_user()
        booted.write("login", "/etc/condor/condor_config.local", _CONFIG)
        condor.start_daemons("login")
        wait_for(lambda: condor.attempt("condor_status")[0] == 0, "the collector")
        for node in NODES:
            condor.start_daemons(node)
        condor.start_sshd()
        wait_for(condor.is_up, "the pool's nodes")
        yield condor
