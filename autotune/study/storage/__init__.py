"""A study's folder: its database, its formats, and which command it belongs to."""
