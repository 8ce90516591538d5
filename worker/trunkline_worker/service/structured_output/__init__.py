"""Turns a request's grammar and thinking budget into the token masks that its steps sample with."""
