"""What data parallelism does to parameters: gradient buckets, ZeRO, and keeping replicas equal."""
