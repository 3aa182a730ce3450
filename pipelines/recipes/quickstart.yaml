# Trains a small ResNet on scikit-learn's digits and makes it twice as fast. Nothing is downloaded.
model:
  id: resnet18
  pretrained: false
  args:
    channels: [64, 64, 128, 128]
data:
  path: sklearn:digits
augment:
  min_crop: 0.8
  flip: false  # A mirrored digit is no digit.
workload:
  image_size: 48
target:
  speedup: 2
precision: fp32
train_teacher:
  steps: 400
search:
  steps: 80
finetune:
  steps: 400
  validate_every: 100
tracking:
  model_name: quickstart
