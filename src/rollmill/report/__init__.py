"""Figures and views of finished results."""
