"""Import and export of ONNX and Core ML shape layers, through `onnx` and `coremltools`."""
