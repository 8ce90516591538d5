"""Which images a step computes, which it keeps, and how far their sequences may go."""
