"""Unattended training to a token target: what to do next, and doing it on any platform."""
