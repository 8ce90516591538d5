"""From output formats and tools to one checked llguidance grammar."""
