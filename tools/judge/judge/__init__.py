"""Checks the simulated clouds' transcripts against the vendors' published models."""
