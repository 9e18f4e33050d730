"""The checks of `train-exporter doctor`. Each yields findings, and changes nothing on the machine."""
