"""From exported data to the next round's weights."""
