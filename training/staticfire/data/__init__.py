"""From users' files to token shards and batches. Nothing here imports torch."""
