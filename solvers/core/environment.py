"""What a process needs in its environment so that it can later be forked safely."""

SINGLE_THREADED = {"OPENBLAS_NUM_THREADS": "1"}
"""The environment in which importing numpy and scipy starts no threads."""
