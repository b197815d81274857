#!/usr/bin/env bash
# Packs a binary that was built on this machine as a Debian package, and prints the package's path. Needs dpkg-dev.
#
#   deploy/package-deb.sh [BINARY] [FOLDER]
#
# The defaults are target/dist/retinue and target/debian. DEBFULLNAME and DEBEMAIL name the maintainer.
set -euo pipefail
umask 022

repository=$(cd "$(dirname "$0")/.." && pwd)
binary=${1:-$repository/target/dist/retinue} folder=${2:-$repository/target/debian}
fail() { echo "$1" >&2; exit 1; }
[[ -f $binary ]] || fail "$binary is not a file; run \`cargo build --profile dist --locked\`, or name the binary"
command -v dpkg-shlibdeps >/dev/null || fail "dpkg-shlibdeps is missing; install dpkg-dev"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/debian/retinue
mkdir -p "$root/DEBIAN"
install -D -m 755 "$binary" "$root/usr/bin/retinue"
install -D -m 644 "$repository/LICENSE" "$root/usr/share/doc/retinue/copyright"

[[ $("$root/usr/bin/retinue" --version) =~ ^retinue\ (.+)$ ]] || fail "$binary is not Retinue"
# In Debian's order, 1.0.0~rc.1 comes before 1.0.0.
version=${BASH_REMATCH[1]/-/'~'}
architecture=$(dpkg --print-architecture)
# dpkg-shlibdeps wants a source package's control file, but needs nothing from it.
touch "$work/debian/control"
libraries=$(cd "$work" && dpkg-shlibdeps -O "$root/usr/bin/retinue")
size=$(du -sk "$root" | cut -f 1)

mkdir -p "$folder"
cat >"$root/DEBIAN/control" <<CONTROL
Package: retinue
Version: $version
Architecture: $architecture
Maintainer: ${DEBFULLNAME:-Retinue maintainers} <${DEBEMAIL:-retinue@localhost}>
Installed-Size: $size
Depends: ${libraries#shlibs:Depends=}, ca-certificates
Suggests: bubblewrap
Section: net
Priority: optional
Description: runs teams of LLM agents durably
 A lead delegates to sub-agents, hands conversations over and waits for
 approvals. Every step is committed, so a run survives the death of any process.
 One binary is the whole mesh on SQLite, or any of its services on PostgreSQL.
CONTROL

package=$folder/retinue_${version}_$architecture.deb
dpkg-deb --root-owner-group --build "$root" "$package" >/dev/null
echo "$package"
