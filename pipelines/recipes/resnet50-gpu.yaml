# ResNet-50 for a GPU. Give --data. At batch 1 a GPU mostly waits for launches, and narrower layers gain little.
model:
  id: timm/resnet50.a1_in1k
workload:
  device: cuda
  batch_size: 64
target:
  speedup: 3  # Against fp32, so fp16 gives part of it.
pruning:
  multiple: 32  # Tensor cores work in tiles.
finetune:
  checkpoint_every: 1000  # The GPU waits while one is written.
