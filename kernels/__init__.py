"""Numba kernels over one rank's arrays. They never communicate, and know nothing of tensors or meshes."""
