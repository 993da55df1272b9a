"""Files that trainers read unchanged, all from the trainable tasks of the train split."""
