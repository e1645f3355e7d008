#!/bin/bash
# Installs Debian 13 in a directory, with the software of a computing centre. Starts nothing.
# A package that is added to the list is installed by the next `make testbed`.
set -euo pipefail
tree=$1

packages=(
    slurmctld slurmd slurm-client munge
    slurmdbd slurm-wlm-mysql-plugin mariadb-server-core mariadb-client-core
    condor
    lmod openmpi-bin libopenmpi-dev libpmix-dev
    gcc libc6-dev ccache make python3 git
    openssh-server iproute2 procps
    libicu76 libssl3t64 ca-certificates uidmap tzdata # for GitHub's runner and Apptainer
)

if [[ ! -e $tree/bootstrapped ]]; then
    rm -rf --one-file-system "$tree"
    # In a mount namespace, so that an interrupted run leaves nothing mounted in the tree.
    unshare --mount debootstrap --variant=minbase trixie "$tree" >/dev/null
    printf '#!/bin/sh\nexit 101\n' >"$tree/usr/sbin/policy-rc.d"
    chmod +x "$tree/usr/sbin/policy-rc.d"
    echo force-unsafe-io >"$tree/etc/dpkg/dpkg.cfg.d/unsafe-io"
    touch "$tree/bootstrapped"
fi

in_tree() { LC_ALL=C DEBIAN_FRONTEND=noninteractive chroot "$tree" "$@"; }
if [[ $(cat "$tree/installed" 2>/dev/null) != "${packages[*]}" ]]; then
    in_tree apt-get update -qq
    in_tree apt-get install -qq --no-install-recommends "${packages[@]}" >/dev/null
    in_tree apt-get clean
    echo "${packages[*]}" >"$tree/installed"
fi
