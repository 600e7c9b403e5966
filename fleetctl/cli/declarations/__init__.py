"""Each command's arguments, options and help text.

`--help` loads all of these modules. To keep it fast, they import no library but click at the top, and each command
imports its action when it runs.
"""
