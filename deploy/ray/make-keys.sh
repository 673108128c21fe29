#!/usr/bin/env bash
# Gives the head random API keys, once, so that the router is never open. Keys in deploy/site.env win over them.
set -euo pipefail
umask 077

keys=~/.config/spillover/keys.env
if [[ ! -s $keys ]]; then
    mkdir -p "$(dirname "$keys")"
    for name in SPILLOVER_API_KEY SPILLOVER_ADMIN_API_KEY; do
        echo "$name=$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')"
    done >"$keys"
fi
