"""A model that transformers runs inside the job."""
