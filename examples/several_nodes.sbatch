#!/usr/bin/env bash
# One worker a node, each with four GPUs. tfloop finds the cluster in Slurm's environment.
# The job saves before its time limit and requeues itself until done.
#   sbatch examples/several_nodes.sbatch --flagfile=data/data.cfg --model_dir=/shared/runs/first
#SBATCH --job-name=tfloop
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

# Some versions of srun do not inherit this from the job.
export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
srun "${PYTHON:-python}" -m tfloop.train "$@" &
run=$!
# srun passes the signal on to every task.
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
