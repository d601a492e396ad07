"""The workers' memory: budgets, leaks and OOM kills."""
