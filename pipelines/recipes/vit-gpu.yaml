# ViT-B/16 for a GPU. Give --data.
model:
  id: google/vit-base-patch16-224
workload:
  device: cuda
  batch_size: 32
target:
  speedup: 3  # Against fp32, so fp16 gives part of it.
pruning:
  multiple: 64  # Tensor cores work in tiles.
finetune:
  checkpoint_every: 1000  # The GPU waits while one is written.
