"""From a `mask_mod` or `score_mod` in plain PyTorch to the device functions that kernels call."""
