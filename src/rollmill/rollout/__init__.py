"""The jobs that grow the tree: prepare, render, generate and grade."""
