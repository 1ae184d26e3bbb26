"""From arrays to shards, and from shards to one commit."""
