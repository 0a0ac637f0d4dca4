#!/bin/bash
# From the repository's root:  sbatch examples/requeue.sbatch runs/job
# On GPUs, add for example:    --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 before the file's name
#SBATCH --job-name=gpt
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2
#SBATCH --time=01:00:00
# Two minutes before the time limit, the ranks save a checkpoint and put the job back in the queue.
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

srun python examples/train_restartable.py "$@"
