"""Train with one optimizer, save, resume in a new Trainer, and compare with one process that does so too."""

import traceback
import warnings
from functools import partial

import torch
from lightning.pytorch import seed_everything

from tests.support.ranks import RankError, run_ranks
from tests.support.training import Case, make_strategy, make_trainer, weights_of

_WORLD_SIZE = 2
_SHARE_OF_THE_UPDATE = 1e-3  # some compute in fp32 or bf16 whatever the weights' dtype


class Swept(Case):
    batches = 8

    def __init__(self, make):
        super().__init__(_WORLD_SIZE)
        self.make = make

    def optimizer(self, params):
        return self.make(list(params))

    def on_train_start(self):
        if hasattr(optimizer := self.trainer.optimizers[0], "train"):
            optimizer.train()

    def on_train_batch_start(self, *_):
        seed_everything(self.global_step, verbose=False)  # for those that draw random numbers


def outcomes(make, strategies, precisions=("64-true", "32-true")):
    """By strategy, "sharded" or "unsharded" if it is right, or else what is wrong.

    An optimizer that one process cannot train or resume gives "invalid".
    """
    if not precisions:
        return dict.fromkeys(strategies, "invalid")
    train = partial(_train, make, precisions[0])
    (expected,) = run_ranks(None, _attempt, train)
    start = {name: value.double() for name, value in weights_of(Swept(make)).items()}
    if isinstance(expected, str) or not 0 < (update := _distance(expected["weights"], start)) < float("inf"):
        return outcomes(make, strategies, precisions[1:])
    # Stock Lightning damages some state when it resumes, such as a `deque`'s limit. To be spared is no fault.
    (uninterrupted,) = run_ranks(None, train, None, ((2, None),))
    found = {}
    for strategy in strategies:
        try:
            results = run_ranks(_WORLD_SIZE, train, strategy, deadline=60)
        except (AssertionError, RankError) as error:
            found[strategy] = str(error)
            continue
        share = min(
            max(_distance(result["weights"], oracle["weights"]) for result in results) / update
            for oracle in (expected, uninterrupted)
        )
        right = "unsharded" if results[0]["is_unsharded"] else "sharded"
        found[strategy] = right if share <= _SHARE_OF_THE_UPDATE else f"off by {share:.2g} of the update"
    return found


def _attempt(train):
    try:
        return train(None)
    except Exception:
        return traceback.format_exc()


def _train(make, precision, strategy, runs=((1, None), (2, "first.ckpt"))):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for epochs, start in runs:
            module = Swept(make)
            chosen = "auto" if strategy is None else make_strategy(strategy)
            trainer = make_trainer(chosen, max_epochs=epochs, precision=precision)
            trainer.fit(module, ckpt_path=start, weights_only=False)
            if epochs == 1:
                trainer.save_checkpoint("first.ckpt")
    is_unsharded = any("steps unsharded" in str(each.message) for each in caught)
    return {"weights": weights_of(module), "is_unsharded": is_unsharded}


def _distance(ours, theirs):
    differences = torch.cat([(ours[name] - theirs[name]).flatten() for name in theirs])
    return differences.nan_to_num(float("inf"), float("inf"), float("inf")).norm().item()
