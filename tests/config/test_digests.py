"""Which changes of the config outdate which allocations and runners."""

import copy

import pytest

from runnerd.config.load import build

TPU = {"accelerator_type": "v4-8", "runtime_version": "base"}
VALUES = {
    "github": {"token": "t", "scopes": ["acme/a", {"name": "labs", "repositories": ["x", "y"]}]},
    "backends": {
        "lab": {"type": "hosts", "hosts": ["one", "two"]},
        "hpc": {"type": "slurm", "ssh": "login"},
        "cloud": {
            "type": "tpu",
            "project": "p",
            "zones": ["z"],
            "service_account": "ci@p.iam",
            "default_credentials": True,
        },
    },
    "pools": {
        "gpu": {"backend": "lab", "labels": ["linux", "gpu"], "gpus": 1, "wait_timeout": "1h"},
        "cpu": {"backend": "lab", "labels": ["cpu"]},
        "hpc": {"backend": "hpc", "labels": ["hpc"], "gpus": 1},
        "tpu": {"backend": "cloud", "labels": ["tpu"], "tpu": TPU},
    },
}
GPU = {"gpu one", "gpu two"}
LAB = GPU | {"cpu one", "cpu two"}
CONTAINER = {"engine": "docker", "image": "runner"}

# A key, a new value for it, and the allocations that this outdates, as "POOL HOST".
CHANGES = [
    ("backends.lab.hosts", ["three", "two", "one"], set()),
    ("backends.lab.hosts", ["one"], {"gpu two", "cpu two"}),
    ("backends.lab.hosts", [{"ssh": "one", "slots": 2}, "two"], set()),
    ("backends.lab.hosts", [{"ssh": "one", "gpus": [1]}, "two"], {"gpu one"}),
    ("backends.lab.cache_gib", 7, set()),
    ("backends.lab.max_runners", 7, set()),
    ("backends.lab.max_gpus", 7, set()),
    ("backends.lab.poll_interval", "7s", set()),
    ("backends.lab.ssh_client", "openssh", set()),
    ("backends.lab.ssh_config", "/dev/null", set()),
    ("backends.lab.probe_timeout", "7s", GPU),
    ("backends.lab.idle_gpu_mib", 7, GPU),
    ("backends.lab.ignore_gpu_processes", ["Xorg"], GPU),
    ("backends.lab.work_dir", "/w", LAB),
    ("backends.lab.scratch_dir", "/s", LAB),
    ("backends.lab.runner_dir", "/r", LAB),
    ("backends.lab.prologue", "module load cuda", LAB),
    ("backends.lab.python", "python3.9", LAB),
    ("backends.hpc.ssh", "other", {"hpc "}),
    ("backends.hpc.tunnel", {}, {"hpc "}),
    ("backends.cloud.zones", ["y", "z"], set()),
    ("backends.cloud.zones", ["y"], {"tpu z"}),
    ("backends.cloud.endpoint", "https://tpu.example.org", set()),
    ("backends.cloud.project", "q", {"tpu z"}),
    ("backends.cloud.service_account", "other@p.iam", {"tpu z"}),
    ("backends.cloud.network", "n", {"tpu z"}),
    ("backends.cloud.subnetwork", "n", {"tpu z"}),
    ("backends.cloud.internal_ips", True, {"tpu z"}),
    ("backends.cloud.ssh_user", "me", {"tpu z"}),
    ("pools.gpu.hosts", ["two", "one"], set()),
    ("pools.gpu.hosts", ["one"], {"gpu two"}),
    ("pools.gpu.scopes", ["acme/a"], set()),
    ("pools.gpu.labels", ["GPU", "Linux"], set()),
    ("pools.gpu.max_runners", 7, set()),
    ("pools.gpu.reuse_timeout", "7s", set()),
    ("pools.gpu.spill_after", "7s", set()),
    ("pools.gpu.budget", {"gpu_hours": 7, "period": "1d"}, set()),
    ("pools.gpu.wait_timeout", "7s", set()),
    ("pools.gpu.cancel_after_wait", True, set()),
    ("pools.gpu.rerun_preempted", 7, set()),
    ("pools.gpu.job_timeout", "6h", set()),  # the default, spelled out
    ("pools.gpu.labels", ["gpu"], GPU),
    ("pools.gpu.gpus", 2, GPU),
    ("pools.gpu.job_timeout", "7h", GPU),
    ("pools.gpu.idle_timeout", "7m", GPU),
    ("pools.gpu.ready_timeout", "7m", GPU),
    ("pools.gpu.max_lifetime", "7h", GPU),
    ("pools.gpu.registration", "token", GPU),
    ("pools.gpu.env", {"A": "1"}, GPU),
    ("pools.gpu.container", CONTAINER, GPU),
    ("pools.gpu.job_containers", {"engine": "docker"}, GPU),
    ("pools.gpu.hooks", {"after": "true"}, GPU),
    ("pools.gpu.keep_failed_workspace", "7m", GPU),
    ("pools.gpu.hold_failed_allocation", "7m", GPU),
    ("pools.gpu.proxy", "proxy:1", GPU),
    ("pools.gpu.no_proxy", ["example.org"], GPU),
    ("pools.gpu.ca_file", "/ca.pem", GPU),
    ("pools.gpu.allow_unconfined", True, GPU),
    ("pools.gpu.allow_forks", True, GPU),
    ("pools.gpu.allow_events", ["workflow_run"], GPU),
    ("pools.hpc.slurm", {"partition": "big"}, {"hpc "}),
    ("pools.tpu.tpu", TPU | {"spot": True}, {"tpu z"}),
]


def config(key="github.token", value="t"):
    values = copy.deepcopy(VALUES)
    *path, last = key.split(".")
    table = values
    for name in path:
        table = table[name]
    table[last] = value
    return build(values, "test")


BEFORE = config()


@pytest.mark.parametrize(("key", "value", "expected"), CHANGES)
def test_change_outdates_only_the_allocations_that_it_bears_on(key, value, expected):
    after = config(key, value)
    outdated = {
        f"{name} {host}"
        for name, pool in BEFORE.pools.items()
        for host in BEFORE.places_of(pool)
        if not after.is_current(BEFORE.digest_for(name, host), name, host)
    }
    assert outdated == expected


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("pools.gpu.scopes", ["labs", "acme/a"], set()),
        ("pools.gpu.scopes", ["labs"], {"acme/a"}),
        ("github.scopes", ["b/b", "acme/a", {"name": "labs", "repositories": ["y", "x"]}], set()),
        ("github.scopes", ["acme/a", {"name": "labs", "repositories": ["x"]}], {"labs"}),
    ],
)
def test_runner_is_outdated_by_a_change_of_its_own_scope(key, value, expected):
    after = config(key, value)
    outdated = {
        scope
        for scope in ("acme/a", "labs")
        if not after.is_current(BEFORE.digest_for("gpu", "one", scope), "gpu", "one", scope)
    }
    assert outdated == expected


def test_upgrade_changes_no_digest():
    """Running allocations hold these. A key that is added must not count at its default."""
    assert BEFORE.digest_for("gpu", "one", "labs") == "c15c7248b4ba6901"
    assert BEFORE.digest_for("tpu", "z") == "8915cece81b3af4d"


def test_first_releases_digest_counts_until_the_config_changes():
    stored = BEFORE.digests["gpu"]
    assert BEFORE.is_current(stored, "gpu", "one", "acme/a")
    assert not config("pools.gpu.gpus", 2).is_current(stored, "gpu", "one")
    assert not BEFORE.is_current("", "removed")
