"""Turns results into lines for a terminal.

A line is a list of (text, style) pairs and never markup, so a name or a log line cannot be mistaken for formatting.
"""
