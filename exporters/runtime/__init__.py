"""Acting with a policy, whether it is live, loaded or served."""
