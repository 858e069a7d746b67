"""Learning from others: cloning, distillation, and a curriculum that is built on that."""
