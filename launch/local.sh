#!/usr/bin/env bash
# Several processes on this machine, joined on loopback, to rehearse a job of several hosts.
# Usage: launch/local.sh PROCESSES --config=... [flags]
# Each process gets DEVICES (2) CPU devices. PORT (29500) is the coordinator's.
set -euo pipefail

count=${1:?Usage: launch/local.sh PROCESSES --config=... [flags]}
shift
export JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=${DEVICES:-2}

pids=()
trap 'kill -TERM "${pids[@]}" 2>/dev/null; wait; exit 143' INT TERM
for ((index = 0; index < count; index++)); do
  "${PYTHON:-python}" -m fgsm_jax.main "$@" \
    --coordinator="127.0.0.1:${PORT:-29500}" --num-processes="$count" --process-id="$index" &
  pids+=($!)
done

status=0
for pid in "${pids[@]}"; do
  wait "$pid" || status=$?
done
exit "$status"
