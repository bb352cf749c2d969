"""Seeing what a job does: traces, drawings, and comparing a run with the one-process run."""
