"""Where results live: typed parquet tables and the row cache."""
