"""An ordinary Flower PyTorch app. Only its server knows of fedtail."""
