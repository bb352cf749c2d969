"""NumPy's functions, on tensors. They take numbers and arrays too, and most only call the op of the same name."""
