# Each rank has half of the blocks. Four small batches pass through them in each step.
trainer:
  accumulate_grad_batches: 4
  strategy:
    class_path: lightning_dp.PipelineStrategy
    init_args:
      pipeline_parallel_size: 2
      schedule: 1f1b
data:
  batch_size: 8
  batches_per_epoch: 1000
