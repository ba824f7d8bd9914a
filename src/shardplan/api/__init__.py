"""Joins readers, planners and runtimes into the calls that `shardplan` exports."""
