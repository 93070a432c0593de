"""Workers, which boot, measure and stop servers: in this process, or as Ray actors."""
