# Lays out and packs the relocatable tree that the tarballs and the packages share.

source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"

# lay_out NAME: builds, fills a new folder named NAME-VERSION-MACHINE, and sets `tree` to it.
lay_out() {
    need_build_tools
    build_release
    local built=$target/release
    tree=$scratch/$1-$(version_of "$built")-$(uname -m)-linux

    add_programs "$built" "$tree"

    add_completions bash bash-completion/completions/fabwire
    add_completions zsh zsh/site-functions/_fabwire
    add_completions fish fish/vendor_completions.d/fabwire.fish

    local documents=$tree/share/doc/fabwire
    install -D -m 644 -t "$documents" README.md LICENSE-APACHE LICENSE-MIT
    cp -r docs "$documents/"
    add_crate_licences "$documents/third-party"
}

# version_of FOLDER: the version of the command in FOLDER.
version_of() {
    "$1/fabwire" --version | cut -d ' ' -f 2
}

# add_programs BUILT PREFIX: puts the command and the plugin where the first finds the second.
add_programs() {
    install -D "$1/fabwire" "$2/bin/fabwire"
    install -D "$1/libfabwire.so" "$2/lib/libnccl-net-fabwire.so"
    ln -s libnccl-net-fabwire.so "$2/lib/librccl-net-fabwire.so"
}

add_completions() {
    mkdir -p "$(dirname "$tree/share/$2")"
    "$tree/bin/fabwire" completions "$1" >"$tree/share/$2"
}

# The crates that are linked in ask for their notices to travel with the binary.
add_crate_licences() {
    local linked crate manifest
    linked=$(cargo tree --locked --edges normal,no-proc-macro --prefix none | cut -d ' ' -f 1,2)
    cargo metadata --locked --format-version 1 --filter-platform "$(rustc --print host-tuple)" |
        jq -r '.packages[] | select(.source) | "\(.name) v\(.version)\t\(.manifest_path)"' |
        while IFS=$'\t' read -r crate manifest; do
            grep -qxF "$crate" <<<"$linked" || continue
            find "$(dirname "$manifest")" -maxdepth 1 -type f -iregex '.*/\(licen[cs]e\|copying\|notice\)[^/]*' \
                -exec install -D -m 644 -t "$1/${crate/ v/-}" {} +
        done
}

# deliver FILE: moves it to target/dist, and prints its path as the only line on standard output.
deliver() {
    mkdir -p "$target/dist"
    mv "$1" "$target/dist/"
    echo "$target/dist/${1##*/}"
}

# Delivers `tree` as a tarball.
pack() {
    tar --create --gzip --sort=name --owner=0 --group=0 --numeric-owner \
        --directory "$scratch" --file "$tree.tar.gz" "${tree##*/}"
    deliver "$tree.tar.gz"
}
