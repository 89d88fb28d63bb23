#!/usr/bin/env bash
# Cross-validation, with one fold for each task of an array. The last to finish writes folds.json.
#   sbatch --array=1-5 examples/folds.sbatch --flagfile=data/data.cfg --model_dir=runs/cv --folds=5
#SBATCH --job-name=tfloop-folds
#SBATCH --gpus=1
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@180

# Submit it again to continue folds that ran out of time; those that are done exit at once.
exec "${PYTHON:-python}" -m tfloop.train "$@" --fold="$SLURM_ARRAY_TASK_ID"
