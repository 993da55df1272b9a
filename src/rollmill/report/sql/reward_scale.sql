-- The range of an environment's plain rewards, where they pass 1 or vary without ever reaching it. Else no row.
SELECT min(reward) AS lowest, max(reward) AS highest FROM grades WHERE correct_assumed GROUP BY rule
HAVING highest > 1 OR (highest < 1 AND bool_or(reward NOT IN (0, -1)))
ORDER BY highest DESC LIMIT 1
