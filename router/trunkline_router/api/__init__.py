"""The fronts that clients call."""
