"""From a task and its ancestors to the exact text and tokens that a model sees."""
