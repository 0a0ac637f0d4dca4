model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  method: full  # or lora, or qlora
data:
  path: examples/orders.jsonl
  batch_size: 4
sample:
  prompt: "I would like four plums and a lemon."
trainer:
  strategy:
    class_path: lightning_dp.ZeROStrategy
    init_args:
      stage: 3
      state_dict_type: sharded
      save_trainable_only: true
      exact_evaluation: true
  callbacks:
    - class_path: lightning_dp.WeightedLoss
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args:
        dirpath: runs/finetune_hf/checkpoints
        every_n_train_steps: 10
  max_epochs: 1
  gradient_clip_val: 1.0
  log_every_n_steps: 5
  default_root_dir: runs/finetune_hf
