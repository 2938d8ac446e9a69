# The legs that run on the software EFA device.

source "$(dirname "${BASH_SOURCE[0]}")/suites.sh"
source "$(dirname "${BASH_SOURCE[0]}")/rigs.sh"

build_efa_suites() {
    build_rigs efa-tests
    build_suites engine plugin efa
}

# use_efa_leg VERSION PROVIDER LIMIT [NAME=VALUE...]: as use_leg, on a device that reorders.
use_efa_leg() {
    use_leg "$1" "$2" "$3"
    leg+=("TEST_RIGS=$rigs" SOFTEFA_JITTER_US=50 "${@:4}")
}

# run_efa_leg LOG
run_efa_leg() {
    # The wrapper comes after the leg's variables, because it reads the number of devices.
    run_suite "$1" 300 env "${leg[@]}" "$rigs/softefa-run" "${suite[engine]}" &&
        run_suite "$1" 300 env "${leg[@]}" "$rigs/softefa-run" "${suite[plugin]}" &&
        run_suite "$1" 600 env "${leg[@]}" "${suite[efa]}"
}

# check_efa_leg VERSION PROVIDER LIMIT [NAME=VALUE...]
check_efa_leg() {
    use_efa_leg "$@"
    report_leg "libfabric $1, $2 on the software device, eager limit $3${4:+, ${*:4}}" run_efa_leg
}
