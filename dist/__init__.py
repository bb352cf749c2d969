"""Meshes, layouts and communication over raw buffers. Nothing here knows what a Tensor is."""
