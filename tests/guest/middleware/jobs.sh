# shellcheck shell=bash
# UCX, MPI and libfabric jobs. Each sets its choice of transport, and only what else the how-to names.
SOURCES=${ROOT-}/repo/tests/guest/middleware
# Where the two MPI ranks run.
HOSTS=${HOSTS-localhost:2}

on_direct_device() { [[ -v FERROCE_DIRECT_JOB ]]; }

# carries KIB CMD...: CMD succeeds, on ferroce, while the device receives at least so much. The
# direct device has no packets to count, so there CMD must be seen to make a QP ready.
carries() {
    local before
    if on_direct_device; then
        FERROCE_LOG=trace exits 0 "${@:2}"
        said "$DEV is served by ferroce" 'ibv_modify_qp.* to RTS'
        return
    fi
    before=$(packets_received)
    FERROCE_LOG=info exits 0 "${@:2}"
    said "$DEV is served by ferroce"
    (($(packets_received) - before >= $1 / 4)) || fail "$DEV did not carry the data"
}

# Without a terminal, Debian's build expects to have been started by mpirun.
on_terminal() { "$@" </dev/ptmx; }

# ucx TRANSPORT TEST [SERVER]: one end of ucx_perftest.
ucx() {
    UCX_TLS=$1 carries 1024 on_terminal ucx_perftest -p "${PORT-13337}" -t "$2" -s 65536 -n 20 -w 2 "${@:3}"
}

# fabric PROVIDER ENDPOINT [SERVER]: one end of fi_pingpong, which checks what it receives.
# The setting is the how-to's, for rxm's own race with a peer that leaves.
fabric() {
    FI_OFI_RXM_CM_PROGRESS_INTERVAL=5000000 carries 1024 fi_pingpong -p "$1" -e "$2" -d "$DEV" -I 5 -c "${@:3}"
}

# apart NAME CMD...: runs CMD in a folder of its own, so that two ends do not share `said`.
apart() { mkdir -p "$1" && (cd "$1" && "${@:2}"); }

build_job() { [[ -e job.$1 ]] || "mpicc.$1" -O -Wall -Werror "$SOURCES/mpi_job.c" -o "job.$1"; }

# mpi_job MPI WAYS LAUNCHER...: has each of mpi_job.c's ways check its data.
mpi_job() {
    local way
    build_job "$1"
    for way in $2; do
        carries 1024 "${@:3}" "./job.$1" "$way"
        said "rank 0 checked $way" "rank 1 checked $way"
    done
}

open_mpi() {
    mpirun.openmpi --allow-run-as-root --host "$HOSTS" -n 2 -x RDMAV_DRIVERS -x FERROCE_LOG "$@"
}

# over_ofi PROVIDER ARGUMENT...
over_ofi() { open_mpi --mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include "$1" "${@:2}"; }

open_mpi_over_ucx() {
    mpi_job openmpi 'messages reallocated one_sided' open_mpi --mca pml ucx --mca osc ucx -x UCX_TLS="$1"
}

# MPI and its registration cache work under `ferroce check`, which finds nothing in either rank.
open_mpi_checked() {
    local way
    build_job openmpi
    for way in messages reallocated one_sided; do
        exits 0 ferroce check --json -- mpirun.openmpi --allow-run-as-root --host "$HOSTS" -n 2 \
            --mca pml ucx --mca osc ucx -x UCX_TLS=rc ./job.openmpi $way
        said "rank 0 checked $way" '"findings":\[\],"processes":2'
    done
}

# MPICH has shared memory of its own for the ranks of one host.
mpich_over_ucx() {
    mpi_job mpich 'messages one_sided late_end' \
        env UCX_TLS="$1" MPIR_CVAR_NOLOCAL=1 mpirun.mpich -hosts "$HOSTS" -n 2
}

open_mpi_over_rxd() { mpi_job openmpi 'messages' over_ofi 'verbs;ofi_rxd'; }

# As the how-to has it, and then with each rank under `ferroce run`. The direct device pins no
# pages, so its registrations cannot be stale.
open_mpi_over_rxm() {
    if on_direct_device; then
        FI_MR_CACHE_MAX_COUNT=1024 mpi_job openmpi 'messages reallocated' over_ofi 'verbs;ofi_rxm'
        return
    fi
    mpi_job openmpi 'messages reallocated' over_ofi 'verbs;ofi_rxm' -x FI_MR_CACHE_MAX_COUNT=0
    mpi_job openmpi 'reallocated' over_ofi 'verbs;ofi_rxm' "$(command -v ferroce)" run --
}

# Why `ferroce run` turns libfabric's cache off, and that no device or provider is the cause.
stale_registrations() {
    mpicc.openmpi "$SOURCES/release_hook.c" -o release_hook
    same "$(RDMAV_DRIVERS='' ./release_hook)" missed
    same "$(RDMAV_DRIVERS='' UCX_MEM_EVENTS=no ./release_hook)" noticed

    mpi_job openmpi reallocated over_ofi 'verbs;ofi_rxm' -x UCX_MEM_EVENTS=no
    exits 1 over_ofi 'verbs;ofi_rxm' ./job.openmpi reallocated
    said 'wrong data'

    # Stock starts rxm only with a small CQ. It then gives the same wrong data, and has the same cure.
    with_stock exits 1 over_ofi 'verbs;ofi_rxm' -x FI_UNIVERSE_SIZE=4 ./job.openmpi reallocated
    said 'wrong data'
    with_stock over_ofi 'verbs;ofi_rxm' -x FI_UNIVERSE_SIZE=4 -x UCX_MEM_EVENTS=no ./job.openmpi reallocated

    exits 0 ferroce doctor
    said '^warning .*libfabric' 'fix: .*FI_MR_CACHE_MAX_COUNT=0'
    exits 0 ferroce run -- ferroce doctor
    never_said '^warning .*libfabric'
}

# confined COMMANDS: runs them on a new direct device that has, like them, no capability, and none
# of the system calls that a default container denies.
confined() {
    grep -qx 'CapEff:\s*0*' /proc/self/status || fail 'the job has capabilities'
    forbid unshare userfaultfd io_uring_setup pidfd_getfd -- ferroce run --private -- \
        bash -Eeuo pipefail -c "$(declare -p SOURCES HOSTS; declare -f); $1"
}

# meet NAME: lets MPI's launchers log in to this guest, and from it, with the key in /share.
meet() {
    hostname "$1"
    install -D -m 600 /share/key /root/.ssh/id_ed25519
    install -m 600 /share/key.pub /root/.ssh/authorized_keys
    printf 'StrictHostKeyChecking no\nLogLevel error\n' >/root/.ssh/config
    mkdir -p /run/sshd
    /usr/sbin/sshd
}
