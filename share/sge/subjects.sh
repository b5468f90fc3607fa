#!/usr/bin/env bash
# A cohort, one task for each line of a list. Each {} stands for the task's line:
#   qsub -t 1-"$(grep -c '' subjects.txt)" subjects.sh subjects.txt bayesimg-segment {}/T1_brain
#$ -N bayesimg-subject
#$ -S /bin/bash
#$ -cwd
#$ -V
#$ -l h_rt=1:00:00
set -euo pipefail

task=${SGE_TASK_ID:?submit this with -t 1-N}
list=${1:?name the list of subjects, and then the command}
shift
subject=$(sed -n "1s/^\xEF\xBB\xBF//; ${task}{s/[[:space:]]*\$//; p}" "$list")
if [[ -z $subject ]]; then
    echo "Line $task of $list is empty, so there is nothing to do."
    exit 0
fi
exec "${@//\{\}/"$subject"}" --jobs="${NSLOTS:-1}"
