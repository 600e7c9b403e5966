"""Connecting to hosts: starting the agent over SSH or locally, and exchanging messages with it."""

import warnings

# Importing asyncssh can warn about ciphers that fleetctl never uses, and cron would email each warning.
warnings.filterwarnings("ignore", module=r"(asyncssh|cryptography|OpenSSL)(\.|$)")
