"""The guard: ranks meet before each collective and compare what it is, and any failure ends the job with one report.

settings     how much is checked, and for how long a rank waits
handshake      what the ranks compare
fingerprint  how values are hashed for that
ledger       what they also compare under SHARDWISE_CHECK=full
start        waiting for ranks that have not joined the job
watch        handshake, waiting and stopping, over MPI
turns        one thread of a rank at a time
exits        a rank that raises or leaves
report       what is printed
"""
