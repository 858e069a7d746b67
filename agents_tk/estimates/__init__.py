"""What a policy would score, from the logs of another."""
