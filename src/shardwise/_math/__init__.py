"""NumPy's functions, on tensors. Each takes numbers and arrays too, and is the registered op of the same name."""
