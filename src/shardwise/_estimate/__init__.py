"""`shardwise plan`: a job's time, memory and traffic, from a dry run of one of its ranks."""
