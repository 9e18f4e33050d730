"""Metrics from every PyTorch rank, and a diagnosis when training stalls."""
