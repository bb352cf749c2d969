"""Float32 magnitudes order as their bits do, with NaN on top, so three passes find the k-th largest of any input."""

MAGNITUDE = 0x7FFFFFFF
DIGITS = ((20, 11), (10, 10), (0, 10))  # (shift, width) of each digit of a magnitude's 31 bits, highest first
