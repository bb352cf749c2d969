"""Reverse-mode differentiation: the tape, and what ops declare for it."""
