# No step waits for the slowest rank, and fast ranks take more of the data. A gradient is at most 4 steps old.
# To drop each step's last gradient instead, set `backup_workers: 1`.
trainer:
  strategy:
    class_path: lightning_dp.AsyncDPStrategy
    init_args:
      max_staleness: 4
