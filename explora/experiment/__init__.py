"""A run's frozen inputs, the state left by previous runs, preflight checks and token budgets."""
