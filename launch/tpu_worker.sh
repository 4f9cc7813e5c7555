#!/usr/bin/env bash
# What launch/tpu.sh runs on each VM. Usage: bash tpu_worker.sh PYTHON [flags]
set -euo pipefail

python=$1
shift
mkdir -p fgsm_jax && cd fgsm_jax

if flock --nonblock job.lock true; then
  tar -xf ../fgsm_jax.tar
  # The image's own Python is too old, so uv provides one.
  python3 -m pip install --quiet --upgrade --target=.tools uv
  .tools/bin/uv venv --quiet --allow-existing --python="$python" .venv
  .tools/bin/uv pip install --quiet --python=.venv --editable '.[tpu]'
  echo "$*" >job.flags
  echo 1 >job.status
  : >job.log
  # shellcheck disable=SC2016
  JAX_PLATFORMS=tpu,cpu setsid flock job.lock bash -c \
    '.venv/bin/python -m fgsm_jax.main "$@" --distributed; echo $? >job.status' job "$@" \
    </dev/null >>job.log 2>&1 &
  echo $! >job.pid
elif [[ $(<job.flags) == "$*" ]]; then
  echo "This job is already running, with the code that it started with."
else
  echo "Another job is running here: $(<job.flags)" >&2
  exit 2
fi

tail --lines=+1 --follow --pid="$(<job.pid)" job.log
exit "$(<job.status)"
