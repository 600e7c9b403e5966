"""What people are told about: conditions that begin and end, the journal's events, and notifications."""
