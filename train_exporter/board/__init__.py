"""One rank's fixed-size shared memory, which can be read without the rank's help."""
