"""The ONNX format: its builder, writer and reader."""
