"""Sharded checkpoints. docs/checkpoints.md describes the format."""
