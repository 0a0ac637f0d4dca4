"""Train the small GPT so that the same command goes on from where any earlier run of it stopped.

torchrun --standalone --nproc-per-node=2 --max-restarts=3 examples/train_restartable.py runs/job
sbatch examples/requeue.sbatch runs/job
"""

import argparse
import os
import warnings

import torch
from gpt import GPT
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from text_data import TextData

from lightning_dp import ZeROStrategy


def topology() -> tuple[int, int]:
    """Nodes, and ranks on each. Read anew at every start, since a restart may bring other numbers."""
    if "LOCAL_WORLD_SIZE" in os.environ:  # torchrun
        ranks, per_node = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
    else:
        ranks = int(os.environ.get("SLURM_NTASKS", 1))
        per_node = int(os.environ.get("SLURM_NTASKS_PER_NODE", ranks))
    return ranks // per_node, per_node


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", help="for this job's checkpoints alone, and shared by all nodes")
    parser.add_argument("--epochs", type=int, default=25)
    parser.add_argument("--batches-per-epoch", type=int, default=50, help="a crash loses at most these")
    parser.add_argument("--batch-size", type=int, default=24, help="of all ranks together")
    args = parser.parse_args()
    nodes, per_node = topology()
    if args.batch_size % (nodes * per_node):
        parser.error(f"--batch-size {args.batch_size} does not divide among {nodes * per_node} ranks")

    warnings.filterwarnings("ignore", message=".*does not have many workers")
    seed_everything(0, verbose=False)
    # With a fixed total, a step sees the same samples at any world size.
    data = TextData(
        batch_size=args.batch_size // (nodes * per_node), batches_per_epoch=args.batches_per_epoch
    )
    trainer = Trainer(
        strategy=ZeROStrategy(stage=2, state_dict_type="sharded", timeout=300),
        accelerator="cuda" if torch.cuda.device_count() >= per_node else "cpu",
        num_nodes=nodes,
        devices=per_node,
        max_epochs=args.epochs,
        gradient_clip_val=1.0,
        default_root_dir=args.folder,
        logger=False,
        # `last.ckpt` in a fixed folder, which every save replaces in one step.
        callbacks=[ModelCheckpoint(args.folder, save_last=True, enable_version_counter=False)],
    )
    trainer.fit(GPT(), data, ckpt_path="last")  # from the beginning, if there is none yet


if __name__ == "__main__":
    main()
