"""Reaching hosts: start a command there and give back its pipes, then speak to the agent over them."""

import warnings

# Importing asyncssh can warn about ciphers that we never use, and under cron a warning becomes mail.
warnings.filterwarnings("ignore", module=r"(asyncssh|cryptography|OpenSSL)(\.|$)")
