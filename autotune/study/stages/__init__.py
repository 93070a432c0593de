"""The stages that boot servers and record what they did. Each asks `decisions` what to do."""
