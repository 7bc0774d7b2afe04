"""The hybrid transformer, its objectives and its samplers."""
