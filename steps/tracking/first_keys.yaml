# The keys that the first release hashed, in its order. This file never changes: a new key needs no entry.
recipe:
  model: {pretrained, architecture, args, labels, keep_all_classes, mean, std, crop_pct}
  data: {holdout, max_damaged, text_column, pair_column, label_column, report_windows}
  target: {speedup, latency_ms, max_drop}
  precision:
  seed:
  device:
  effort:
  workload: {runtime, device, batch_size, threads, image_size, sequence_length, phase, tensorrt, cuda_graphs}
  augment: {min_crop, flip}
  train_teacher: {steps, epochs, batch_size, memory_gb, accumulation, learning_rate, weight_decay, warmup, decay,
    clip_norm, mixed_precision, checkpoint_every, enabled, label_smoothing}
  quantize: {samples, kl_per_doubling}
  profile: {plans, pairs}
  pruning: {kinds, multiple, min_keep, max_dropped_blocks}
  importance: {method, samples}
  probes: {enabled, every, pairs, attempts, margin}
  search: {steps, epochs, batch_size, memory_gb, accumulation, learning_rate, weight_decay, warmup, decay, clip_norm,
    mixed_precision, checkpoint_every, gpus, temperature, logit_mse, gate_learning_rate, gate_decay, gate_warmup, ramp,
    sparsity, binarisation, patience, dual: {initial, step, proportional, smoothing, clip}}
  refit: {rounds, samples, ridge}
  finetune: {steps, epochs, batch_size, memory_gb, accumulation, learning_rate, weight_decay, warmup, decay, clip_norm,
    mixed_precision, checkpoint_every, gpus, temperature, final_temperature, logit_mse, features, feature_loss,
    label_loss, whiten, batchnorm, validate_every}
  plain: {ratio, norm, scores}
  sparsity: {zeros, scores}
  masked: {mode, steps, ratio, block_size, target, weight, denormalise, normalise, vocabulary, tokenizer, token_ids,
    latent_weight, latent_loss}
  qat: {steps, learning_rate}
  throughput: {max_latency_ms, max_memory_mb, max_batch_size}
spec:
  architecture: {library, task, name, args, heads}
  preprocessing: {image_size, crop_pct, crop_mode, interpolation, mean, std,
    sequence_length, vocabulary_size, pad_id, token_types, files}
  labels:
  plan:
  sparse:
