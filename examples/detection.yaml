# In this folder: slimgate run detection.yaml --set data.args.root=path/to/coco
model:
  id: detection:Detector
  task: detection:Detection
data:
  path: detection:coco
target:
  speedup: 1.3
