"""What release 0.1.0 promised, checked against today's code.

These tests use only the command line, the public API and stored files, so they hold however the package is laid out.
The files in `v0_1_0/` were written by that release, through `python -m tests.compat.generate`. Never edit them to
make a test pass: a failure here means that somebody's script or state would break.
"""
