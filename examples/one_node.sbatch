#!/usr/bin/env bash
# One node with four GPUs. The job saves before its time limit and requeues itself until done.
#   sbatch examples/one_node.sbatch --flagfile=data/data.cfg --model_dir=runs/first
#SBATCH --job-name=tfloop
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

"${PYTHON:-python}" -m tfloop.train "$@" &
run=$!
trap 'warned=1; kill -USR1 "$run"' USR1
wait "$run"
status=$?

# Only after the warning: a job that was cancelled must stay so.
if [[ -n ${warned:-} ]]; then
  wait "$run" # The trap cut the first wait short.
  status=$?
  if [[ $status == 75 ]]; then scontrol requeue "$SLURM_JOB_ID"; fi
fi
exit "$status"
