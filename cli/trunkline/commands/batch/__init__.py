"""`trunkline batch`: sends a file of requests to a server, and writes the answers as JSON Lines or a table."""
