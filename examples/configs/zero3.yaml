# Each rank keeps only its share of everything, and gathers the weights a block at a time.
trainer:
  strategy:
    class_path: lightning_dp.ZeROStrategy
    init_args:
      stage: 3
