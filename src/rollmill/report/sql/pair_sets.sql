SELECT tree, pair_set, stage, signal, sum(COLUMNS(pair_yield.* EXCLUDE (tree, round, arm, split, greedy, pair_set)))
FROM pair_yield JOIN pair_sets USING (pair_set)
GROUP BY tree, pair_set, stage, signal, position
ORDER BY position
