#!/usr/bin/env bash
# One worker of a cluster without Slurm. Run it on each machine, with the same WORKERS and flags:
#   WORKERS=host-a:2222,host-b:2222 examples/tf_config.sh 0 --flagfile=data/data.cfg --model_dir=/shared/run
#   WORKERS=host-a:2222,host-b:2222 examples/tf_config.sh 1 --flagfile=data/data.cfg --model_dir=/shared/run
set -eu
index=$1
shift
addresses="\"${WORKERS//,/\", \"}\""
export TF_CONFIG="{\"cluster\": {\"worker\": [$addresses]}, \"task\": {\"type\": \"worker\", \"index\": $index}}"
exec "${PYTHON:-python}" -m tfloop.train "$@"
