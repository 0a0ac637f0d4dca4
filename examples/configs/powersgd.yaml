# DDP for a slow network: each weight matrix's gradient travels as two thin factors.
trainer:
  strategy:
    class_path: lightning_dp.BucketedDDPStrategy
    init_args:
      compression:
        class_path: lightning_dp.compression.PowerSGD
        init_args:
          rank: 20
          values: int8
