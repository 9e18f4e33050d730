"""What both a rank and `run` need to start a watcher."""

import os

PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
PR_SET_PTRACER = 0x59616D61  # the prctl by which a process lets another read it, under Linux's Yama
