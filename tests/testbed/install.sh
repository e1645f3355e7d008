#!/bin/bash
# Installs the real parts that the tests run against. Needs root on Debian, and micromamba.
set -euo pipefail
testbed=$1
PATH=$PATH:/usr/sbin:/sbin

fail() { echo "make testbed: $*" >&2; exit 1; }
[[ $(id -u) == 0 ]] || fail "this installs Debian packages, so run it as root"
command -v micromamba >/dev/null || fail "install micromamba first: https://mamba.readthedocs.io"

packages=(slurmctld slurmd slurm-client munge openssh-server openssh-client docker-registry
    docker.io podman runc git iproute2 libicu-dev make python3-venv tcsh uidmap
    systemd systemd-container libpam-systemd dbus dbus-user-session procps sudo tzdata
    debootstrap user-mode-linux nfs-kernel-server kmod gcc libc6-dev ccache chromium
    libjemalloc2)
if ! dpkg --status "${packages[@]}" >/dev/null 2>&1; then
    # The tests start their own servers, on loopback. The packaged ones would listen everywhere.
    if [[ ! -e /usr/sbin/policy-rc.d ]]; then
        printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
        chmod +x /usr/sbin/policy-rc.d
        trap 'rm /usr/sbin/policy-rc.d' EXIT
    fi
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
        -o DPkg::Lock::Timeout=600 "${packages[@]}"
fi

from_conda() {
    [[ -e $testbed/$1/installed ]] && return
    rm -rf "${testbed:?}/$1"
    micromamba create --quiet --yes --prefix "$testbed/$1" --channel conda-forge "$2"
    touch "$testbed/$1/installed"
}
# At its default level, compressing a test image takes 5 s of CPU. At the lowest it takes 0.5 s.
compress_quickly() {
    local program=$testbed/$1/bin/mksquashfs
    [[ ! -e $program.real ]] || return 0
    ln "$program" "$program.real"
    cat >"$program.new" <<END
#!/bin/sh
case "\$*" in *-noappend*) set -- "\$@" -Xcompression-level 1 ;; esac
exec "$program.real" "\$@"
END
    chmod +x "$program.new"
    mv "$program.new" "$program"
}
# Unpacked, since installing it would bring a mail server and set up a cluster.
unpack_gridengine() {
    local tree=$testbed/gridengine
    if [[ ! -e $tree/installed ]]; then
        rm -rf "$tree"
        install -d -o _apt "$tree/debs"
        (cd "$tree/debs" && apt-get download -qq gridengine-{common,client,master,exec})
        for package in "$tree"/debs/*.deb; do dpkg --extract "$package" "$tree"; done
        rm -r "$tree/debs"
        touch "$tree/installed"
    fi
    # Its master loads a library from there, whatever SGE_ROOT says.
    [[ -e /usr/lib/gridengine ]] || ln -sfn "$tree/usr/lib/gridengine" /usr/lib/gridengine
}

umask 022
mkdir -p "$testbed"
"$(dirname "$0")/install-tree.sh" "$testbed/debian13" &
tree_installer=$!
from_conda apptainer apptainer
from_conda singularity singularityce
compress_quickly apptainer
compress_quickly singularity
from_conda runner actions-runner
from_conda python36 python=3.6
from_conda compose docker-compose
unpack_gridengine
wait $tree_installer
