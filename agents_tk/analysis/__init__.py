"""Which of several policies is better, and why one acts as it does."""
