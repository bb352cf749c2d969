"""Seeing what a job does, or would do: traces, drawings, and what the `shardwise` command reports."""
