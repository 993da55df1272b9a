"""Where answers are really executed and scored."""
