"""Sweeps: several runs of one training stage under one cap, of which the weak ones are paused early."""
