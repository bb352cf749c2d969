"""The functions of `sw` that make tensors and compute with them. Most only call the op of the same name."""
