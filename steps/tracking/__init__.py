"""All that slimgate keeps in MLflow. Nothing here imports ZenML."""
