"""Asking Slurm's commands about the cluster, for `runnerd init`. Every call here blocks."""

import os
import re

from runnerd.backends.shells import Shell
from runnerd.backends.slurm import node_share, partitions
from runnerd.backends.slurm.partitions import Node, Partition
from runnerd.text import one_line

_TIMEOUT = 15


def list_partitions(shell: Shell, *options: str) -> tuple[dict[str, Partition], str]:
    """Return the partitions by name or, if there are none, what sinfo said instead."""
    # These variables would filter sinfo's output, or change its format.
    for name in [name for name in os.environ if name.startswith("SINFO_")]:
        del os.environ[name]
    result = shell.run([*partitions.SINFO, *options], _TIMEOUT)
    found = partitions.parse(result.stdout)
    return found, "" if found else one_line(result.stderr, 1) or "sinfo lists no partition"


def list_accounts(shell: Shell) -> list[str]:
    """Return the user's accounts, the default first.

    The list is empty at the many sites that have no sacctmgr, or no slurmdbd behind it.
    """
    argv = ["sacctmgr", "--noheader", "--parsable2", "show", "user", shell.user, "withassoc"]
    result = shell.run([*argv, "format=DefaultAccount,Account"], _TIMEOUT)
    rows = re.findall(r"(?m)^([^\s|]*)\|([^\s|]+)$", result.stdout) if result.code == 0 else []
    return list(dict.fromkeys(name for row in rows for name in row if name))


def partition_rules(shell: Shell, names: list[str]) -> node_share.Rules:
    """Return what these partitions allow. A limit that Slurm does not show counts as absent."""
    shown = [node_share.settings(_scontrol_show(shell, "partition", name)) for name in names]
    qos_limits = ""
    if qos := sorted({partition.get("QoS", "N/A") for partition in shown} - {"N/A"}):
        argv = ["sacctmgr", "--noheader", "--parsable2", "show", "qos", ",".join(qos)]
        qos_limits = shell.run([*argv, "format=MaxTRES,MaxTRESPerNode"], _TIMEOUT).stdout
    config = node_share.settings(_scontrol_show(shell, "config"))
    return node_share.rules(config, shown, qos_limits)


def usable_nodes(shell: Shell, nodes: list[Node]) -> list[Node]:
    """Return the nodes less the cores and memory that the site reserves, which sinfo includes."""
    names = ",".join(dict.fromkeys(node.name for node in nodes if node.name))
    lines = _scontrol_show(shell, "node", names).splitlines() if names else []
    shown = map(node_share.settings, lines)
    details = {each.get("NodeName"): each for each in shown}
    return [node_share.usable(node, details.get(node.name, {})) for node in nodes]


def _scontrol_show(shell: Shell, *what: str) -> str:
    return shell.run(["scontrol", "--all", "--oneliner", "show", *what], _TIMEOUT).stdout
