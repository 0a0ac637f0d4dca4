# Every rank keeps everything; gradients are averaged in buckets while backward runs.
trainer:
  strategy:
    class_path: lightning_dp.BucketedDDPStrategy
    init_args:
      bucket_cap_mb: 25
