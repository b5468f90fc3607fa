#!/usr/bin/env bash
# One run, split over an array. Number the tasks from 1 with no gaps:
#   id=$(sbatch --parsable --array=1-16 shards.sh bayesimg-fibres subject)
#   sbatch --dependency=afterok:$id --wrap 'bayesimg merge subject.bedpostX'
# To repeat some tasks, state the whole count: sbatch --array=3,7 --export=ALL,SHARDS=16 ...
#SBATCH --job-name=bayesimg-shard
#SBATCH --cpus-per-task=1
#SBATCH --mem=4G
#SBATCH --time=1:00:00
#SBATCH --requeue
set -euo pipefail

shard=${SLURM_ARRAY_TASK_ID:?submit this with --array=1-N}/${SHARDS:-$SLURM_ARRAY_TASK_COUNT}
exec "$@" --shard="$shard" --resume --jobs="${SLURM_CPUS_PER_TASK:-1}"
