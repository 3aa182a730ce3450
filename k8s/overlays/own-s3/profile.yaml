# For `slimgate run --on`. docs/cluster.md lists all keys.
image: registry.example.com/slimgate:0.1.0
namespace: slimgate
bucket: s3://your-bucket
zenml:
  inside: http://slimgate-zenml:8080
  outside: http://127.0.0.1:8080  # kubectl port-forward service/slimgate-zenml 8080
mlflow:
  inside: http://slimgate-mlflow:5000
  outside: http://127.0.0.1:5000  # kubectl port-forward service/slimgate-mlflow 5000
serving:
  gpu: NVIDIA-L4  # The node label nvidia.com/gpu.product. Leave it out to serve on CPUs.
training:
  gpu: any
data: {claim: slimgate-data, path: /data}
cache: {claim: slimgate-cache, path: /cache}
