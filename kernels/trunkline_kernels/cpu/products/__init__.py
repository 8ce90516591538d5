"""Matrix products on a CPU, for every weight format, dense or in experts."""
