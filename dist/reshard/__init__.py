"""Changing a value's layout: `planner.py` chooses the steps, and `executor.py` runs them."""
