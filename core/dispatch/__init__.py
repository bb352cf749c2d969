"""From a call of an op to its result. `_dispatch.pyx` is the one path, and a `Mode` is how a feature attaches to it."""
