#!/bin/bash
# Trains a job or a sweep on all these nodes, through as many allocations as it takes:
#
#   sbatch train.sbatch job.yaml [OPTIONS OF quadriga run]
#
# Change the sizes, and add your site's --account and --partition. See docs/researcher/slurm.md.
#SBATCH --job-name=quadriga
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --mem=128G
#SBATCH --time=4:00:00
# Keep these two. They let Slurm start the script again, and keep what it has printed so far.
#SBATCH --requeue
#SBATCH --open-mode=append

# Load modules or activate an environment here, unless the shell that calls sbatch has.

exec quadriga run "$@"
