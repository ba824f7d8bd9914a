"""Readers and writers for every file that shardplan touches."""
