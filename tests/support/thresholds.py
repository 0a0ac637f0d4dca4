"""Lower the library's size thresholds, so that tiny tensors take the paths that those of real models take."""

from contextlib import ExitStack, contextmanager
from unittest import mock

from lightning_dp.comm import messages
from lightning_dp.engine import gradient_shards, offload, redistribute, reducer, weights
from lightning_dp.engine.zero3 import units
from lightning_dp.engine.zero3 import weights as zero3_weights
from lightning_dp.loop import drift

# The tests' matrices have about 200 elements and their biases about 15, so both sides of each are taken.
_LOWERED = [
    (reducer, "_EAGER_NUMEL", 100),
    (gradient_shards, "_FREED_BYTES", 256),
    (weights, "_COMPARE_NUMEL", 64),
    (zero3_weights, "_FINGERPRINT_WORDS", 32),
    (redistribute, "_BATCH_NUMEL", 128),
    (drift, "_PIECE", 128),
    (messages, "_BATCH_BYTES", 512),
    (offload, "_BOUNCE_BYTES", 256),
    (offload, "_MOST_BYTES_PASSING", 1024),
    (units, "_WRITE_CHECK_BYTES", 1024),
]


@contextmanager
def lowered():
    with ExitStack() as stack:
        for module, name, value in _LOWERED:
            stack.enter_context(mock.patch.object(module, name, value))
        yield
