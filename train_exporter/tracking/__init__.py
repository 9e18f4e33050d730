"""Judgements that need the job's past: open incidents, learned stall limits and goodput."""
