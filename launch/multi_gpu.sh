#!/usr/bin/env bash
# One process on all the GPUs of this machine, or those in CUDA_VISIBLE_DEVICES.
# Usage: launch/multi_gpu.sh --config=configs/wrn_str2_smooth.py [flags]
set -euo pipefail

# With cuda first, the job stops at once if there is no usable GPU.
export JAX_PLATFORMS=cuda,cpu
exec "${PYTHON:-python}" -m fgsm_jax.main "$@"
