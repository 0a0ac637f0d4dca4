# Each rank keeps only its share of the optimizer state and of the gradients.
trainer:
  strategy:
    class_path: lightning_dp.ZeROStrategy
    init_args:
      stage: 2
