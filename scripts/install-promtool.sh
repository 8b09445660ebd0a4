#!/usr/bin/env bash
# Copies promtool from Debian's or Ubuntu's package into the folder given, without root.
# conda-forge's Prometheus has only the server.
set -euo pipefail
folder=$(realpath "$1")

if ! command -v apt-get >/dev/null; then
    echo "Without apt-get, the alert rules are tested only with a promtool on the PATH." >&2
    exit
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
mkdir -p lists/partial
apt=(apt-get -qq -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work"
    -o "APT::Sandbox::User=$(id -un)")
"${apt[@]}" update
# Later distributions have moved promtool to a package of its own.
"${apt[@]}" download '^(prometheus|promtool)$'
for package in *.deb; do
    dpkg-deb --extract "$package" files
done
cp files/usr/bin/promtool "$folder"
