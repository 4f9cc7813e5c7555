#!/usr/bin/env bash
# A study as a job array, with a GPU for each shard. Submit it again to finish what is left: the
# whole array, or a part such as --array=2,5. The number of shards is the size of the study's
# first array, which is kept in runs/shards. SHARDS sets another number.
# Usage: sbatch --array=0-7 launch/slurm_sweep.sbatch configs/studies/table5.py [flags]
#SBATCH --job-name=fgsm_jax_sweep
#SBATCH --array=0-3
#SBATCH --ntasks=1
#SBATCH --gpus=1
#SBATCH --cpus-per-task=4
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@180
set -euo pipefail

kept=runs/shards/$(printf '%s\0' "$@" | cksum | cut -d' ' -f1)
shards=${SHARDS:-$(cat "$kept" 2>/dev/null || true)}
span=$((SLURM_ARRAY_TASK_MAX - SLURM_ARRAY_TASK_MIN + 1))
if [[ -z $shards ]] && ((span == SLURM_ARRAY_TASK_COUNT && SLURM_ARRAY_TASK_MIN <= (span > 1))); then
  shards=$span
fi
if [[ -z $shards ]] || ((SLURM_ARRAY_TASK_MAX > shards || span > shards)); then
  echo "This array does not show how many shards the study has${shards:+ (it had $shards)}." \
    "Say so, as in: SHARDS=8 sbatch --array=2,5 ..." >&2
  exit 2
fi
mkdir -p runs/shards
echo "$shards" >"$kept.$SLURM_ARRAY_TASK_ID" && mv "$kept.$SLURM_ARRAY_TASK_ID" "$kept"
shard=$((SLURM_ARRAY_TASK_ID % shards))/$shards
echo "Running shard $shard."

# With cuda first, the job stops at once if there is no usable GPU.
export JAX_PLATFORMS=cuda,cpu
# Some versions of Slurm do not pass the job's --cpus-per-task on to srun.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
  "${PYTHON:-python}" -m fgsm_jax.main sweep "$@" --shard="$shard"
