"""Benchmarks. docs/performance.md has the commands, the method and the figures."""
