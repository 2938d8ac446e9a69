# Installs fabwire in each documented way, outside the checkout, and runs it from there.

source "$(dirname "$0")/../lib/suites.sh"
cd "$root"

need_build_tools
need_packages binutils
unset LD_LIBRARY_PATH PKG_CONFIG_PATH
export FABWIRE_DEVICES=lo
# All routes share their dependencies here. Not in the usual folder: every copy of this crate
# writes the same libfabwire.so.
export CARGO_TARGET_DIR=$target/install

# check_command ROUTE PREFIX
check_command() {
    step 300 "$1: fabwire bench" env -C / "$2/bin/fabwire" bench --sizes 0,8,64k
}

# check_plugin ROUTE COMMAND FOLDER: a job that COMMAND launches loads a working plugin from FOLDER.
check_plugin() {
    step 600 "$1: fabwire run -- fabwire check" \
        env -C / "$2" run -- "$2" check --json >"$scratch/check.json"
    [[ $(jq -r .plugin.path "$scratch/check.json") == "$(realpath "$3")"/* ]] ||
        die "$1: the plugin that was checked is not the one in $3"
}

# The working tree as it is now, committed: the checkout may have changes, or be a shallow clone.
snapshot=$scratch/repository
make_snapshot() {
    mkdir "$snapshot"
    git ls-files -z --cached --others --exclude-standard |
        tar --create --null --ignore-failed-read --files-from - | tar --extract --directory "$snapshot"
    git -C "$snapshot" init --quiet --initial-branch=main
    git -C "$snapshot" add --all
    git -C "$snapshot" -c user.name=test -c user.email=test@localhost -c commit.gpgSign=false \
        commit --quiet --no-verify --message snapshot
}

check_tarball() {
    local tarball file name prefix="$scratch/moved elsewhere"
    tarball=$(scripts/dev dist)
    mkdir "$prefix"
    tar --extract --strip-components=1 --file "$tarball" --directory "$prefix"
    for file in bash-completion/completions/fabwire zsh/site-functions/_fabwire \
        fish/vendor_completions.d/fabwire.fish doc/fabwire/LICENSE-{APACHE,MIT}; do
        [[ -s $prefix/share/$file ]] || die "the tarball lacks share/$file"
    done
    compgen -G "$prefix/share/doc/fabwire/third-party/libc-*/LICENSE*" >/dev/null ||
        die "the tarball lacks the licences of the crates that it links"
    for file in bin/fabwire lib/libnccl-net-fabwire.so; do
        readelf --dynamic "$prefix/$file" >"$scratch/dynamic"
        grep -q 'NEEDED.*libfabric\.so\.1' "$scratch/dynamic" || die "$file does not use the machine's libfabric"
        if grep -E 'RPATH|RUNPATH' "$scratch/dynamic"; then die "$file names a folder of this machine"; fi
    done
    check_command tarball "$prefix"
    check_plugin tarball "$prefix/bin/fabwire" "$prefix"

    # These are the names that NCCL and RCCL give dlopen when NCCL_NET_PLUGIN=fabwire.
    build_c_client "$scratch/client"
    for name in lib{n,r}ccl-net-fabwire.so; do
        step 300 "tarball: loading $name by name" env -C / LD_LIBRARY_PATH="$prefix/lib" "$scratch/client" "$name"
    done
}

check_wheel() {
    local wheel environment="$scratch/python environment"
    wheel=$(scripts/dev wheel)
    step 300 "wheel: making a virtual environment" python3 -m venv "$environment"
    step 300 "wheel: pip install" "$environment/bin/pip" install --quiet --no-index "$wheel"
    check_plugin wheel "$environment/bin/fabwire" "$environment"

    # The loader stops at this file, as it would at finding none.
    mkdir "$scratch/broken"
    touch "$scratch/broken/libfabric.so.1"
    if LD_LIBRARY_PATH=$scratch/broken "$environment/bin/fabwire" info 2>"$scratch/advice" ||
        ! grep -q 'apt-get install libfabric1' "$scratch/advice"; then
        die "without a libfabric, the wheel does not say what to install"
    fi
}

# Into a root folder of its own, so that this machine's packages stay as they are.
check_deb() {
    local deb system=$scratch/system
    deb=$(scripts/dev deb)
    step 120 "deb: its dependencies can be met" apt-get install --simulate -qq "$deb"
    mkdir "$system"
    step 120 "deb: dpkg --install" dpkg --root="$system" --log=/dev/null \
        --force-not-root --ignore-depends=libfabric1,libc6,libgcc-s1 --install "$deb"
    check_plugin deb "$system/usr/bin/fabwire" "$system"
}

# Cargo takes the tarball's build for this checkout too. The next route shows that the files compile.
check_git() {
    step 1800 "cargo install --git" env -C "$scratch" \
        cargo install --locked --root "$scratch/from-git" --git "file://$snapshot" fabwire
    check_command "cargo install --git" "$scratch/from-git"
}

check_package() {
    rm -f "$CARGO_TARGET_DIR"/package/*.crate
    # The installation below is the verification.
    step 300 "cargo package" env -C "$snapshot" cargo package --locked --no-verify
    mkdir "$scratch/package"
    tar --extract --strip-components=1 --file "$CARGO_TARGET_DIR"/package/*.crate --directory "$scratch/package"
    step 1800 "cargo install --path" env -C "$scratch" \
        cargo install --locked --root "$scratch/from-package" --path package
    check_command "cargo install --path" "$scratch/from-package"
}

check_dependent_crate() {
    local crate=$snapshot/tests/dependent optional pulled_in
    # The same versions as everywhere else, so that a new release of one fails no check.
    cp Cargo.lock "$crate/"
    step 1800 "a dependent crate" env -C "$crate" cargo run
    optional=$(cargo metadata --no-deps --format-version 1 |
        jq -r '.packages[0].dependencies[] | select(.optional) | .name')
    # Build tools are left out: cc and bindgen use shlex for themselves.
    pulled_in=$(env -C "$crate" cargo tree --edges normal --prefix none | cut -d ' ' -f 1)
    if grep -xF "$optional" <<<"$pulled_in"; then
        die "without default features, fabwire still pulls in the crates above"
    fi
}

make_snapshot
check_tarball
check_wheel
check_deb
check_git
check_package
check_dependent_crate
say "the tarball, the wheel, the Debian package, both cargo routes and the dependent crate work"
