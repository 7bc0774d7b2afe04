"""Answering a file of prompts into a file."""
