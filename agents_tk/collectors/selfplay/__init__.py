"""Playing a game against frozen copies of the learner."""
