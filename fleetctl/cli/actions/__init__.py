"""What each command does once its arguments are parsed: call a use case, print the result, and give the exit status."""
