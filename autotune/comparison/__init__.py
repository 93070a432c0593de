"""`compare`: two launches head to head, or a study's winner against its stored figures."""
