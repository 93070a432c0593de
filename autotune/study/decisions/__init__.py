"""What to boot next, when to stop, and who won. These are functions of plain data: none boots, waits or writes."""
