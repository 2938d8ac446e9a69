# An emulated machine with a Soft-RoCE device, which sees this machine's files read-only.
# It needs no KVM and has no network card. Its kernel is the distribution's own.

source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"

guest=$cache/guest
GUEST_MODULES=(virtio_pci 9pnet_virtio 9p crc32_generic dummy rdma_rxe rdma_ucm ib_uverbs)

kernel_packages() {
    local meta=linux-image-amd64
    apt-cache show "$meta" &>/dev/null || meta=linux-image-generic
    # Debian keeps everything in the image's package; Ubuntu has the modules in two more.
    local direct
    mapfile -t direct < <(versioned_dependencies "$meta")
    ((${#direct[@]})) || die "no kernel package was found behind $meta"
    { printf '%s\n' "${direct[@]}" && versioned_dependencies "${direct[@]}"; } | sort -u
}

versioned_dependencies() {
    apt-cache depends "$@" | awk '$1 == "Depends:" && $2 ~ /^linux-(image|modules).*-[0-9]/ { print $2 }'
}

# Unpacked, not installed: a kernel package would change how this machine boots, and QEMU's can
# push out packages of another QEMU version.
need_guest() {
    [[ $(uname -m) == x86_64 ]] || die "the emulated machine runs this one's programs, which must be x86-64"
    need_packages cpio kmod iproute2 xz-utils zstd ibverbs-providers
    [[ ! -f $guest/.installed ]] || return 0
    has apt-get || die "the emulated machine is made from Debian's or Ubuntu's packages"
    update_package_lists
    local packages package
    packages=$(
        kernel_packages
        printf '%s\n' busybox-static qemu-system-{x86,common,data} seabios
        apt-get --simulate install --no-install-recommends qemu-system-x86 | awk '$1 == "Inst" { print $2 }'
    )
    mapfile -t packages < <(sort -u <<<"$packages")
    rm -rf "$guest"
    mkdir -p "$guest" "$scratch/packages"
    step 1800 "downloading a kernel, QEMU and busybox into $guest" \
        env -C "$scratch/packages" apt-get download -qq -o APT::Sandbox::User="$(id -un)" "${packages[@]}"
    for package in "$scratch"/packages/*.deb; do dpkg-deb --extract "$package" "$guest"; done
    if [[ ! -d $guest/lib/modules ]]; then
        mkdir -p "$guest/lib"
        ln -s ../usr/lib/modules "$guest/lib/modules"
    fi
    depmod --basedir "$guest" "$(guest_kernel)"
    touch "$guest/.installed"
}

guest_kernel() { basename "$guest"/lib/modules/*; }

# make_initramfs JOB FILE: busybox, the modules in the order to load them, and the job.
make_initramfs() {
    local tree=$scratch/initramfs module copy number=100
    mkdir -p "$tree"/{bin,host,modules}
    cp "$(find "$guest" -type f -path '*/bin/busybox' -print -quit)" "$tree/bin/"
    install -m 755 "$root/scripts/guest/init" "$tree/"
    cp "$1" "$tree/job"
    while read -r module; do
        copy=$tree/modules/$((number++)).ko
        case $module in
        *.xz) xzcat "$module" ;;
        *.zst) zstdcat "$module" ;;
        *) cat "$module" ;;
        esac >"$copy"
    done < <(modprobe --all --quiet --dirname "$guest" --set-version "$(guest_kernel)" \
        --show-depends "${GUEST_MODULES[@]}" | awk '$1 == "insmod" && !seen[$2]++ { print $2 }')
    (cd "$tree" && find . | cpio --quiet --create --format=newc) >"$2"
}

# run_in_guest SECONDS JOB: boots, runs the bash script JOB as root, and fails if that does.
run_in_guest() {
    local libraries=$guest/usr/lib/x86_64-linux-gnu console=$scratch/console.log
    make_initramfs "$2" "$scratch/initramfs.cpio"
    step "$1" "booting Linux $(guest_kernel) with Soft-RoCE, under emulation" \
        env LD_LIBRARY_PATH="$libraries:$guest/lib/x86_64-linux-gnu" QEMU_MODULE_DIR="$libraries/qemu" \
        "$guest/usr/bin/qemu-system-x86_64" -L "$guest/usr/share/qemu" -L "$guest/usr/share/seabios" \
        -accel tcg -cpu max -smp 2 -m 3G -nodefaults -nic none -display none -no-reboot \
        -chardev "stdio,id=console,logfile=$console" -serial chardev:console \
        -kernel "$guest/boot/vmlinuz-$(guest_kernel)" -initrd "$scratch/initramfs.cpio" \
        -append "console=ttyS0 quiet panic=-1 mitigations=off" \
        -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap
    # QEMU's own status is 0 whatever happened inside.
    grep -q '^guest job: passed' "$console" || die "the job in the emulated machine failed"
}
