"""Which rank holds which block of a tensor. This is arithmetic only: nothing here communicates.

mesh         `ProcessMesh`, and the groups of ranks along its axes
placements   `Shard`, `Replicate` and `Partial`, in which users spell a layout
tiling       the same as the engine holds it: `Layout`, `Tiling`, `Box` and `Piece`
interning    values that exist once, so that comparing two layouts is comparing two pointers
"""
