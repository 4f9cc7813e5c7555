#!/usr/bin/env bash
# Installs this working tree on every VM of a Cloud TPU, starts one job on them all, and follows
# its log. The job outlives the connection; the same command attaches to it again, or resumes it.
# Usage: launch/tpu.sh TPU_NAME ZONE --config=wrn+str2+smooth --workdir=gs://BUCKET/run [flags]
# REMOTE_PYTHON (3.12) is the version that uv provides on the VMs, or an interpreter there.
set -euo pipefail

usage="Usage: launch/tpu.sh TPU_NAME ZONE --config=... --workdir=gs://... [flags]"
name=${1:?$usage} zone=${2:?$usage}
shift 2
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
cd "$(dirname "$0")/.."

# Every file that git does not ignore, as it is on disk now.
git ls-files -z --cached --others --exclude-standard |
  tar --create --file="$scratch/fgsm_jax.tar" --null --ignore-failed-read --files-from=-
gcloud compute tpus tpu-vm scp "$scratch/fgsm_jax.tar" launch/tpu_worker.sh "$name:" \
  --zone="$zone" --worker=all
gcloud compute tpus tpu-vm ssh "$name" --zone="$zone" --worker=all \
  --command="bash tpu_worker.sh $(printf '%q ' "${REMOTE_PYTHON:-3.12}" "$@")"
