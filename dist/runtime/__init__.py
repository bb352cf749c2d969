"""The job that this process is part of: how it was launched, its rank, and its share of the machine.

world       the current transport, the rank and the world size
launch      joining the job on import
launchers   what each launcher's environment variables mean; support for a new launcher goes here
node        the other ranks of this machine, as /proc shows them
cores       dividing the machine's cores among its ranks
process     the few facts that higher layers hand down to `dist`
context     giving a context variable a value within a block
"""
