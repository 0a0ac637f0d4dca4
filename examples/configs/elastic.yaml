# DiLoCo that goes on while one replica is left. Start it with `lightning-dp launch`, which restarts the dead.
trainer:
  strategy:
    class_path: lightning_dp.DiLoCoStrategy
    init_args:
      sync_every: 50
      min_replicas: 1
