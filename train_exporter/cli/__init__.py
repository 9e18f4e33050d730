"""The `train-exporter` command."""
