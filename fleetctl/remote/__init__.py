"""One host's agent, as typed calls: the client, what is sent to start a process, and copying files."""
