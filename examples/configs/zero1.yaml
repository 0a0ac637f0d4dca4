# Each rank keeps only its share of the optimizer state.
trainer:
  strategy:
    class_path: lightning_dp.ZeROStrategy
    init_args:
      stage: 1
