-- The mean of each part of the reward after each stage, over the answers that have it. Weighted as accuracy is.
WITH standing AS (
    SELECT node.tree, node.stage, weight, unnest(map_entries(parts)) AS part
    FROM nodes AS node
    JOIN (SELECT tree, sample_id AS answer_id, parts FROM grades WHERE cardinality(parts) > 0) USING (tree, answer_id)
    WHERE weight > 0
)
SELECT tree, stage, part.key AS part, round(sum(weight * part.value) / sum(weight), 12) AS mean
FROM standing JOIN stages USING (stage)
WHERE output = 'answer'
GROUP BY ALL
ORDER BY part
