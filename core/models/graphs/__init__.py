"""Teachers that are only an ONNX file. Such a graph can be rounded, fused and fed smaller images, but not trained."""
