"""TF-Agents' contract for saved policies, in both directions."""
