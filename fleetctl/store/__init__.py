"""What the controller keeps in its state folder: the journal and the job store."""
