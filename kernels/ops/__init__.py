"""Kernels for both devices: the views and checks around a loop of `cpu` or `cuda`."""
