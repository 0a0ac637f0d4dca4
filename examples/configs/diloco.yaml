# Each rank trains on its own. Once in 50 steps they merge their progress, a fifth of the model at a time,
# in 4 bits a value, while training goes on.
trainer:
  strategy:
    class_path: lightning_dp.DiLoCoStrategy
    init_args:
      sync_every: 50
      fragments: 5
      overlap_steps: 2
      compression: int4
