#!/bin/bash
# From the repository's root:  sbatch examples/elastic.sbatch runs/elastic
# The folder must be shared by all nodes. Further arguments go to the script.
#SBATCH --job-name=elastic-gpt
#SBATCH --nodes=4
# One launcher a node, which starts that node's ranks itself.
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=2
#SBATCH --time=01:00:00
# The job outlives a node that fails, unless that is the first, on which this file runs.
#SBATCH --no-kill
# Three minutes before the time limit, the replicas save a checkpoint and the job goes back into the queue.
#SBATCH --signal=TERM@180
#SBATCH --requeue
#SBATCH --open-mode=append

folder=${1:?name a folder that all nodes share}
shift
store=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1):$((20000 + SLURM_JOB_ID % 10000))
replicas=2 # on each node
if [ -e "$folder/last.ckpt" ]; then
    set -- --ckpt_path "$folder/last.ckpt" "$@"
fi

# The inner shell runs on each node, and fills in that node's number and name.
srun --kill-on-bad-exit=0 --wait=0 \
    bash -c 'exec lightning-dp launch --node-rank "$SLURM_NODEID" --address "$SLURMD_NODENAME" "$@"' launch \
    --num-nodes "$SLURM_JOB_NUM_NODES" --store "$store" --replicas "$replicas" --grace-period 150 \
    examples/train_gpt.py fit \
    --trainer.num_nodes "$SLURM_JOB_NUM_NODES" --trainer.devices "$replicas" \
    --trainer.strategy lightning_dp.DiLoCoStrategy \
    --trainer.strategy.sync_every 50 --trainer.strategy.min_replicas 2 \
    --trainer.default_root_dir "$folder" \
    --trainer.callbacks+ ModelCheckpoint --trainer.callbacks.dirpath "$folder" \
    --trainer.callbacks.save_last true --trainer.callbacks.enable_version_counter false \
    "$@"
status=$?

# 143 is SIGTERM. `scancel` sends it to this shell too, so a cancelled job does not get this far.
if [ "$status" -eq 143 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
