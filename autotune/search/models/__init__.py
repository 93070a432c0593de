"""What the trials predict about settings that have not been booted: speed, memory and time."""
