#!/bin/bash
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-gpu=8
#
#     sbatch --job-name=llama-ft train.sbatch train.py [ARGUMENTS...]
#
# The job is called llama-ft-JOBID in metrics and pages.
set -euo pipefail

# A folder that every node can write to, and that Prometheus reads with file_sd_configs.
export TRAIN_EXPORTER_DISCOVERY_DIR=${TRAIN_EXPORTER_DISCOVERY_DIR:-/shared/train-exporter}

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=$((20000 + SLURM_JOB_ID % 10000)) # jobs may share a node

# `run` goes inside srun: on each node it then keeps the step alive until the job's end has been scraped.
srun train-exporter run -- torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" \
    --nproc-per-node "$SLURM_GPUS_ON_NODE" \
    --rdzv-backend c10d \
    --rdzv-endpoint "${nodes[0]}:$port" \
    --rdzv-id "$SLURM_JOB_ID" \
    "$@"
