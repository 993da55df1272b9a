"""Programs that are sent into a sandbox as text. They use only the standard library of Python 3.6."""
