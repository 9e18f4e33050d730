"""Works out which job, node and rank a process belongs to, and gets our settings past launchers."""
