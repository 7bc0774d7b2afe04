"""One run: preparing it, the dry run, an attempt under its limits, and the training loop."""
