"""The job that this process is part of: how it was launched, its rank, and its share of the machine."""
