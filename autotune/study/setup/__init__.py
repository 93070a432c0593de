"""From the user's options to a problem that is checked against the machine, before anything boots."""
