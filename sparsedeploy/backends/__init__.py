"""Code generation for networks: ONNX graphs and C."""
