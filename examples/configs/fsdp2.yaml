# Weights, gradients and optimizer state are sharded by torch's own `fully_shard`.
trainer:
  strategy:
    class_path: lightning_dp.FSDP2Strategy
    init_args:
      sharding_strategy: FULL_SHARD
