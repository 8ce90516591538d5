"""What `make deploy-check` runs."""
