"""A served model as one ONNX graph, from raw cells to risks and a class name."""
