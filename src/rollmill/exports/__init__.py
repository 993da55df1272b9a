"""What is made of graded trees: credit, preference pairs, and the files that trainers read."""
