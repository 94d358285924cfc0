"""The values, the planner, the primitives and the definition, in PyTorch and einops."""
