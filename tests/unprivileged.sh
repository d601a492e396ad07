#!/usr/bin/env bash
# Runs a command as an ordinary user at the usual `ulimit -n`. Linux exempts root from limits that others meet.
set -euo pipefail
ulimit -n 1024
if [ "$(id -u)" != 0 ]; then
    exec "$@"
fi
HOME=$(mktemp -d)
trap 'rm -rf "$HOME"' EXIT
chown 65534 "$HOME"
export HOME TMPDIR=$HOME HYPOTHESIS_STORAGE_DIRECTORY=$HOME
# The user keeps one right, to read files, since Python or the checkout may be in root's home folder.
# Docker withholds that right, but its images need none.
keep=(--inh-caps +dac_read_search --ambient-caps +dac_read_search)
setpriv "${keep[@]}" true 2>/dev/null || keep=()
setpriv --reuid 65534 --regid 65534 --clear-groups "${keep[@]}" "$@"
