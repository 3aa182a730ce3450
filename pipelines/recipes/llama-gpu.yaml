# SmolLM2, a small Llama, for prefill on a GPU. Give --data.
model:
  id: HuggingFaceTB/SmolLM2-135M-Instruct
workload:
  device: cuda
  batch_size: 8
  sequence_length: 512
target:
  speedup: 2  # Against fp32, so fp16 gives part of it.
pruning:
  multiple: 64  # Tensor cores work in tiles.
finetune:
  checkpoint_every: 1000  # The GPU waits while one is written.
