#!/bin/bash
# Runs a command with loopback as its only network, and ends whatever it leaves running.
# That also frees port 80 for config.sh, and hides the test cluster from other users.
# Where namespaces are not allowed, the command runs as it is.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

if [[ ${1-} == --inside ]]; then
    shift
    ip link set lo up
    ip address add 127.0.0.2/8 dev lo # with one address, glibc resolves no host name
    echo 0 >/proc/sys/net/ipv4/ip_unprivileged_port_start
    # This shell stays as process 1, to reap orphans.
    setpriv --inh-caps=-all --ambient-caps=-all "$@"
    exit
fi

unshare=(unshare --net --pid --fork --mount-proc --kill-child)
[[ $(id -u) == 0 ]] || unshare+=(--map-current-user --keep-caps)
if "${unshare[@]}" "$0" --inside true 2>/dev/null; then
    exec "${unshare[@]}" "$0" --inside "$@"
fi
exec "$@"
