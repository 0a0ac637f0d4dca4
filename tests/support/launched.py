"""A training script for the real launchers: `launched.py START_METHOD STAGE OUTPUT`."""

import sys

import torch

from tests.support.training import Case, make_strategy, make_trainer, weights_of

if __name__ == "__main__":
    start_method, stage, output = sys.argv[1:]
    model = Case(world_size=2)
    trainer = make_trainer(make_strategy(int(stage), transport="auto", start_method=start_method), devices=2)
    trainer.fit(model)
    trainer.predict(model, torch.utils.data.DataLoader(torch.ones(4, 12)), return_predictions=False)
    weights = weights_of(model)
    if trainer.is_global_zero:
        torch.save({"weights": weights, "seen": []}, output)
