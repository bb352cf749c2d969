"""Running an op. `_dispatch.pyx` is the path that every call takes, and `planning.py` fills its cache."""
