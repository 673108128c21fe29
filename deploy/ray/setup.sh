#!/usr/bin/env bash
# Installs the checkout that `ray up` copied to this machine, and any further Python packages that are named.
# With SPILLOVER_VENV set, that environment is used as it is.
set -euo pipefail
cd ~/spillover-src
source deploy/ray/env.sh

# `ray down` and `ray exec` look for `ray` on a shell's PATH.
hook='[ ! -f ~/spillover-src/deploy/ray/env.sh ] || . ~/spillover-src/deploy/ray/env.sh'
grep --quiet --no-messages --line-regexp --fixed-strings "$hook" ~/.bashrc || printf '\n%s\n' "$hook" >>~/.bashrc

if [[ -n "${SPILLOVER_VENV:-}" ]]; then
    [[ -x "$SPILLOVER_VENV/bin/spillover" ]] && exit
    echo "SPILLOVER_VENV is $SPILLOVER_VENV, but Spillover is not installed there on $HOSTNAME" >&2
    exit 1
fi

python=${SPILLOVER_PYTHON:-python3}
if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "Spillover needs Python 3.11 or newer on $HOSTNAME; name one as SPILLOVER_PYTHON in deploy/site.env" >&2
    exit 1
fi

[[ -x ~/spillover-venv/bin/pip ]] || "$python" -m venv ~/spillover-venv
install=(~/spillover-venv/bin/pip install --disable-pip-version-check --progress-bar off --constraint constraints.txt)

# The store moves host memory only, so Mooncake's build without CUDA serves GPU machines too.
extras=mooncake-cpu,valkey,s3
if (($(spillover_gpus))); then
    extras+=,cuda
else # Torch's own index has a build without CUDA, but not every version of torch's dependencies.
    "${install[@]}" --no-deps --index-url "${SPILLOVER_CPU_TORCH_INDEX:-https://download.pytorch.org/whl/cpu}" torch
fi

rm -rf build # Or setuptools would install what it finds there from the last time.
"${install[@]}" ".[$extras]" "$@"
