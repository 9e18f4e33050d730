"""GPUs through NVML, and the network ports that connect them."""
