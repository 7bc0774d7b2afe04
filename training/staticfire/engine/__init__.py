"""The one training loop and what it needs: optimisers, schedules, checkpoints, stops, hardware."""
