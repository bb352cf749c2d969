"""Collectives, and the transports that carry them. A new collective goes in `collectives.py`."""
