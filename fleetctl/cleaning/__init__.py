"""What `clean` removes from the controller's state folder."""
