"""What an algorithm is made from."""
