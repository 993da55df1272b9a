"""Bug fixing in a sandboxed shell."""
