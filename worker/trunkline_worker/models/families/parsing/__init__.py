"""What several families share in reading config.json."""
