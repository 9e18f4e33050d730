"""The torch-free process that reads a node's ranks into snapshots and drives the outputs."""
