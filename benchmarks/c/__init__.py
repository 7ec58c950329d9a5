"""The C library beside ONNX Runtime."""
