"""The `shardwise` command."""
