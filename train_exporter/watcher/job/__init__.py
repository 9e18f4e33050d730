"""The watcher's model of the job's ranks on its own node."""
