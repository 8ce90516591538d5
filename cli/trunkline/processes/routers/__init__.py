"""Several router processes behind one server's ports, for `--api-server-count`."""
