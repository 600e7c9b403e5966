"""Readers for host files: lists with one host on each line, and CSV or TSV tables."""
