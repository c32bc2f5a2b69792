"""Benchmarks of itp against baseline methods on a directory of tables."""
