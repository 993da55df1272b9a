"""`rollmill grade`: prediction files in, verdicts and a scorecard out."""
