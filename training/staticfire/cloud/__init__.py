"""This package defines stages and runs them on Modal, with their uploads, volumes and billing."""
