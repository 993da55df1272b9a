"""Sample a tree of rollouts, grade it by execution, and turn it into training data."""
