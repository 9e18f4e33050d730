"""The program that `train-exporter demo` trains."""
