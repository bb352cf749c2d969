"""Math on single numbers, which the loops of either device call."""
