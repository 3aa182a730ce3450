"""Run the pipeline on Kubernetes or Kubeflow. See docs/cluster.md."""
