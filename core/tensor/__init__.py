"""The Tensor type, and what it is made of: dtypes, specs and memory. `_methods.pyx` maps operators to ops."""
