#!/usr/bin/env bash
# One run, split over an array. Number the tasks from 1 with no gaps:
#   qsub -t 1-16 shards.sh bayesimg-fibres subject
#   qsub -cwd -V -hold_jid bayesimg-shard -b y bayesimg merge subject.bedpostX
# To repeat some tasks, state the whole count: qsub -t 3 -v SHARDS=16 ...
#$ -N bayesimg-shard
#$ -S /bin/bash
#$ -cwd
#$ -V
#$ -r y
#$ -l h_rt=1:00:00
set -euo pipefail

shard=${SGE_TASK_ID:?submit this with -t 1-N}/${SHARDS:-$SGE_TASK_LAST}
exec "$@" --shard="$shard" --resume --jobs="${NSLOTS:-1}"
