# For `slimgate run --on`. docs/cluster.md lists all keys.
image: registry.example.com/slimgate:0.1.0
namespace: slimgate
bucket: s3://your-bucket
zenml: https://zenml.example.com
mlflow: https://mlflow.example.com
serving:
  gpu: NVIDIA-L4  # The node label nvidia.com/gpu.product. Leave it out to serve on CPUs.
training:
  gpu: any
data: {claim: slimgate-data, path: /data}
cache: {claim: slimgate-cache, path: /cache}
