"""What to try next: spaces, objectives, rules, the memory model and proposals."""
