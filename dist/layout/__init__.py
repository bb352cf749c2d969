"""Meshes, placements, and the arithmetic of which rank holds which block. Nothing here communicates."""
