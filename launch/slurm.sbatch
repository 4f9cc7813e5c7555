#!/usr/bin/env bash
# One run over several nodes, with a process for each GPU. Near its time limit it saves and
# requeues itself. The workdir must be on a file system that the nodes share.
# Usage: sbatch [--nodes=4] launch/slurm.sbatch --config=configs/wrn_str2_smooth.py [flags]
#SBATCH --job-name=fgsm_jax
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@180
set -euo pipefail

# With cuda first, the job stops at once if there is no usable GPU.
export JAX_PLATFORMS=cuda,cpu
# Some versions of Slurm do not pass the job's --cpus-per-task on to srun.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=1 \
  "${PYTHON:-python}" -m fgsm_jax.main "$@" --distributed &
step=$!
# Without --batch, scancel signals the tasks and not this script.
trap 'scancel --signal=TERM "$SLURM_JOB_ID"; wait "$step" || scontrol requeue "$SLURM_JOB_ID"; exit' USR1
wait "$step"
