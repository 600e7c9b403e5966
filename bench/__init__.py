"""Benchmarks. Every figure is compared with another from the same run, and every run's result is checked."""
