"""Kernels over one rank's arrays.

The modules at this level serve both devices: math on single numbers, and the views and checks around each loop. The
loops are in `cpu` and `cuda`, under the same names, and `devices.on(array)` chooses between them.
"""
