#!/usr/bin/env bash
# Gives the head random API keys and a secret for the store, once, so that neither the router nor the pages are open.
# Those in deploy/site.env win over them. An existing file gains no secret, which would strand the pages stored so far.
set -euo pipefail
umask 077

keys=~/.config/spillover/keys.env
if [[ ! -s $keys ]]; then
    mkdir -p "$(dirname "$keys")"
    for name in SPILLOVER_API_KEY SPILLOVER_ADMIN_API_KEY SPILLOVER_STORE_SECRET; do
        echo "$name=$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')"
    done >"$keys"
fi
