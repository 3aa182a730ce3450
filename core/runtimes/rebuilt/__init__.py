"""Write the ONNX graphs of a rebuilt model straight from its weights, in the precision that ships."""
