"""Seeing what a job does, or would do: traces, drawings, and the commands compare, plan and doctor."""
