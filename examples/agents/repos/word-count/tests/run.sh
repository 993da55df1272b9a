#!/bin/bash
set -e
test "$(echo "a z z a b a" | sh top_word.sh)" = a
test "$(echo "to be" "to" | sh top_word.sh)" = to
test "$(echo "b z b" | sh top_word.sh)" = b
