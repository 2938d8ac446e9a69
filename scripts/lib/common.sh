# What every command starts with: strict mode, folders, messages and steps with a time limit.

# A command may reach this file through more than one other.
! declare -F finish >/dev/null || return 0

set -euo pipefail
shopt -s inherit_errexit

root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
cache=${XDG_CACHE_HOME:-$HOME/.cache}/fabwire
target=$(realpath -m "${CARGO_TARGET_DIR:-$root/target}")
export CARGO_TARGET_DIR=$target
# Debian leaves these out of an ordinary user's PATH; `ip`, `tc` and `modprobe` live there.
PATH=$PATH:/usr/sbin:/sbin

scratch=$(mktemp -d -t fabwire.XXXXXX)
background=()

# A command that has more to undo defines this again.
undo() { :; }

finish() {
    if ((${#background[@]})); then
        kill "${background[@]}" 2>/dev/null || true
        wait "${background[@]}" 2>/dev/null || true
    fi
    undo
    rm -rf "$scratch"
}
trap finish EXIT
trap 'exit 130' INT
trap 'exit 143' TERM

say() { printf '==> %s\n' "$*" >&2; }

die() {
    printf 'scripts/dev: %s\n' "$*" >&2
    exit 1
}

has() { command -v "$1" >/dev/null; }

# require_count NAME VALUE
require_count() {
    [[ $2 =~ ^[1-9][0-9]*$ ]] || die "$1 must be a whole number above 0, not \"$2\""
}

# start SECONDS COMMAND...: runs it in the background; `collect` gives its result.
# At the limit its whole process group ends, so that a hung test leaves no peer behind.
start() {
    timeout --verbose --kill-after=10 "$@" </dev/null &
    background+=($!)
}

# Waits for the command started last, and returns its status.
collect() {
    local status=0
    wait "${background[-1]}" || status=$?
    unset 'background[-1]'
    return "$status"
}

# limit SECONDS COMMAND...
# `timeout` takes its command out of Ctrl-C's reach; waiting for it lets our traps pass that on.
limit() {
    start "$@"
    collect
}

# step SECONDS TITLE COMMAND...: announces a command, and stops the script if it fails.
step() {
    local seconds=$1 title=$2
    shift 2
    say "$title"
    limit "$seconds" "$@" || die "failed with status $?: $title"
}

# Sets the array `as_root` to the prefix that runs a command as root. $1 says what for.
need_root() {
    as_root=()
    ((EUID != 0)) || return 0
    has sudo || die "$1 needs root, and sudo is not installed"
    # Ask for the password now: a step has no terminal to ask on.
    sudo true || die "$1 needs root, and sudo refused"
    as_root=(sudo)
}
