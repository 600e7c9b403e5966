"""Faults at random on real OpenSSH hosts, and an observer that reads only /proc and files."""
