#!/bin/bash
# Lends a node, or --nodes of them, to a standing Quadriga cluster until the time limit:
#
#   sbatch worker.sbatch --coordinator head.example.com:7460 --credentials credentials/worker
#
# Change the sizes, and add your site's --account and --partition. See docs/operator/deploy.md.
#SBATCH --job-name=quadriga-worker
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --mem=128G
#SBATCH --time=24:00:00
# Three minutes before the limit, the worker's jobs save and move to other workers.
#SBATCH --signal=TERM@180
#SBATCH --open-mode=append

# Load modules or activate an environment here, unless the shell that calls sbatch has.

# It is a step, since Slurm warns only steps of a preemption. The shell outlasts SIGTERM, which the
# worker gets too, and then removes the worker's home.
exec srun --cpus-per-task="$SLURM_CPUS_PER_TASK" bash -c '
  home=$(mktemp -d) || exit
  trap "rm -rf \"\$home\"" EXIT
  trap : TERM
  quadriga worker --id "$SLURMD_NODENAME-$SLURM_JOB_ID" --home "$home" --grace-seconds 170 "$@"
' worker "$@"
