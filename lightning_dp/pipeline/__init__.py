"""The runtime of `PipelineStrategy`, which builds on `torch.distributed.pipelining` and needs no Lightning.

A *stage* is a run of the model's repeated blocks. Every stage runs the user's own step: it skips the blocks
before its own, puts the received activations into its first block, and leaves the step when the next stage's
first block is called. The last stage runs to the end, and so has the loss.

Read `placement.py` (which stage has what), `model.py` (a rank's part of the model), `forward.py` (one stage's
run of a step), and then `schedule.py` (micro-batches through all stages). `groups.py` has the process groups.
"""
