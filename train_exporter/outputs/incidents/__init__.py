"""Incident files and notifications."""
