#!/bin/sh
# Prints the most frequent word of standard input.
tr -s ' ' '\n' | uniq -c | sort -rn | head -n 1 | tr -d ' 0-9'
