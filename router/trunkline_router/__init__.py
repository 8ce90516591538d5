"""The router: it validates, tokenises, admits, chooses a worker and detokenises."""

__all__: list[str] = []
