# A Debian package of the tarball's files, for the release of Debian or Ubuntu that builds it.

source "$(dirname "$0")/../lib/package.sh"
cd "$root"

need_packages dpkg-dev
lay_out fabwire
version=$(version_of "$tree/bin")

cd "$scratch"
mkdir -p debian/fabwire/DEBIAN
usr=debian/fabwire/usr
mv "$tree" "$usr"
mv "$usr/share/zsh/site-functions" "$usr/share/zsh/vendor-completions"
cat "$root"/LICENSE-{MIT,APACHE} >"$usr/share/doc/fabwire/copyright"
chmod -R u=rwX,go=rX debian/fabwire

cp "$root/packaging/deb/control" debian/
# Debian's tools read the version from a changelog.
printf 'fabwire (%s) unstable; urgency=medium\n\n  * Built from source.\n\n -- %s  %s\n' \
    "$version" "fabwire maintainers <root@localhost>" "$(date -R)" >debian/changelog
# The control file names libfabric itself, so that the one of AWS's EFA installer will do too.
step 120 "finding the dependencies" \
    dpkg-shlibdeps -xlibfabric1 "$usr/bin/fabwire" "$usr/lib/libnccl-net-fabwire.so"
step 120 "describing the package" dpkg-gencontrol -Pdebian/fabwire
step 300 "packing the package" dpkg-deb --root-owner-group --build debian/fabwire . >&2
deliver fabwire_*.deb
