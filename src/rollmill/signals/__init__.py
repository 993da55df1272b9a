"""What the tree teaches: credit, pairs, advantages and their exports."""
