"""A real Grid Engine with one host, run by the test user. It has 8 slots and 4 made-up GPUs."""

import contextlib
import getpass
import re
import socket
import subprocess
from xml.etree import ElementTree

from tests.testbed import parts
from tests.testbed.parts import SYSTEM_PATH, free_port, run, server, wait_for

_BOOTSTRAP = """\
admin_user {user}
default_domain none
ignore_fqdn true
spooling_method classic
spooling_lib libspoolc
spooling_params {root}/default/common;{root}/qmaster
binary_path {root}/bin
qmaster_spool_dir {root}/qmaster
security_mode none
listener_threads 2
worker_threads 2
scheduler_threads 1
"""
_NO_RESTRICTIONS = "user_lists NONE\nxuser_lists NONE\n"
_HOST = f"""\
hostname localhost
complex_values gpu=4
load_scaling NONE
usage_scaling NONE
report_variables NONE
projects NONE
xprojects NONE
{_NO_RESTRICTIONS}"""
_PARALLEL_ENVIRONMENT = f"""\
pe_name smp
slots 8
allocation_rule $pe_slots
start_proc_args NONE
stop_proc_args NONE
qsort_args NONE
control_slaves FALSE
job_is_first_task TRUE
urgency_slots min
accounting_summary TRUE
{_NO_RESTRICTIONS}"""


class GridEngine:
    def __init__(self, root, programs):
        self.root = root
        self.env = {
            "PATH": f"{programs}:{SYSTEM_PATH}",
            "SGE_ROOT": str(root),
            "SGE_CELL": "default",
            "SGE_QMASTER_PORT": str(free_port()),
            "SGE_EXECD_PORT": str(free_port()),
        }

    def __call__(self, *argv):
        return run(*argv, env=self.env)

    def answers(self, *argv):
        done = subprocess.run(argv, env=self.env, capture_output=True, timeout=60)
        return done.returncode == 0 and done.stdout

    def configure(self, option, text):
        (self.root / "input").write_text(text)
        self("qconf", option, self.root / "input")

    def jobs(self):
        """The state of each live job, by its id."""
        jobs = ElementTree.fromstring(self("qstat", "-xml")).iter("job_list")
        return {job.findtext("JB_job_number"): job.findtext("state") for job in jobs}

    def drain(self):
        self.answers("qdel", "-u", getpass.getuser())
        wait_for(lambda: not self.jobs(), "Grid Engine to drain")


@contextlib.contextmanager
def running(root):
    tree = parts.installed("gridengine/usr")
    if [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))]:
        parts.unavailable("Grid Engine listens on every address; `make test` gives it a namespace")
    programs = tree / "lib/gridengine"
    grid, log = GridEngine(root, programs), root / "servers.log"
    _install(grid, programs, tree / "share/gridengine")
    in_foreground = grid.env | {"SGE_ND": "1"}
    with server([programs / "sge_qmaster"], log, in_foreground) as master:
        wait_for(lambda: grid.answers("qconf", "-sh"), f"the master; see {log}")
        _add_host(grid)
        with server([programs / "sge_execd"], log, in_foreground):
            wait_for(lambda: not grid.answers("qselect", "-qs", "u"), f"the host; see {log}")
            yield grid
        master.kill()  # by itself it takes eight seconds to stop


def _with(text, **values):
    """Return the text of a configuration, with other values for some of its keys."""
    for key, value in values.items():
        text = re.sub(rf"(?m)^{key} .*", f"{key} {value}", text)
    return text


def _install(grid, programs, share):
    root, common, user = grid.root, grid.root / "default/common", getpass.getuser()
    for name in ("default/common", "qmaster/job_scripts", "execd", "bin", "utilbin", "lib"):
        (root / name).mkdir(parents=True)
    architecture = run(share / "util/arch").strip()
    for name in ("bin", "utilbin", "lib"):
        (root / name / architecture).symlink_to(programs)
    (root / "util").symlink_to(share / "util")
    (common / "bootstrap").write_text(_BOOTSTRAP.format(user=user, root=root))
    (common / "act_qmaster").write_text("localhost\n")
    (common / "host_aliases").write_text(f"localhost {socket.gethostname()}\n")
    configuration = _with(
        (share / "default-configuration").read_text(),
        execd_spool_dir=root / "execd",
        mailer="/bin/true",
        min_uid=0,
        min_gid=0,
        load_report_time="00:00:02",
        execd_params="INHERIT_ENV=false",
    )
    (common / "configuration").write_text(configuration)
    grid("spoolinit", "classic", "libspoolc", f"{common};{root}/qmaster", "init")
    grid("spooldefaults", "complexes", share / "util/resources/centry")
    grid("spooldefaults", "usersets", share / "util/resources/usersets")
    grid("spooldefaults", "managers", user)


def _add_host(grid):
    at_once = {"schedule_interval": "0:0:2", "flush_submit_sec": 1, "flush_finish_sec": 1}
    grid.configure("-Msconf", _with(grid("qconf", "-ssconf"), **at_once))
    grid.configure("-Mc", grid("qconf", "-sc") + "gpu gpu INT <= YES JOB 0 0\n")
    grid("qconf", "-as", "localhost")
    grid.configure("-Ae", _HOST)
    grid.configure("-Ap", _PARALLEL_ENVIRONMENT)
    queue = {"qname": "all.q", "hostlist": "localhost", "slots": 8, "pe_list": "smp"}
    grid.configure("-Aq", _with(grid("qconf", "-sq"), **queue, load_thresholds="NONE"))
