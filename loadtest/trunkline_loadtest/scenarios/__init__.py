"""`make loadtest`: scenarios at a fixed arrival rate, sent by ghz or k6 and held to thresholds."""
