-- Counts for each stage of each tree. Extra samples count as a cost, and in no rate.
WITH placed AS (
    SELECT
        node.tree, node.stage,
        count(*) AS nodes,
        count(*) - count(node.sample_id) AS skipped,
        count(*) FILTER (node.sample_id IS NOT NULL AND draft_correct) AS right_drafts,
        count(*) FILTER (node.sample_id IS NOT NULL AND NOT draft_correct) AS wrong_drafts,
        count(*) FILTER (correct AND NOT draft_correct) AS repaired,
        count(*) FILTER (NOT correct AND draft_correct) AS broken,
        count(*) FILTER (verdict = 'incorrect' AND draft_correct) AS false_alarms,
        count(*) FILTER (verdict = 'correct' AND NOT draft_correct) AS misses,
        count(node.sample_id) - count(verdict) AS no_verdict,
        count(parent) > 0 AS has_drafts
    FROM nodes AS node
    LEFT JOIN (SELECT tree, sample_id, verdict FROM grades WHERE verdict IS NOT NULL) USING (tree, sample_id)
    WHERE NOT node.extra
    GROUP BY ALL
),
sampled AS (
    SELECT
        tree, stage,
        count(*) AS samples,
        count(*) FILTER (placed_first IS NULL) AS extra_samples,
        histogram(finish_reason) AS finish_reasons,
        sum(prompt_tokens) AS prompt_tokens,
        round(
            nullif(sum(cached_share * prompt_tokens), 0) / sum(prompt_tokens) FILTER (cached_share IS NOT NULL), 4
        ) AS cached_share,
        sum(completion_tokens) AS completion_tokens,
        count(*) - count(completion_tokens) AS uncounted
    FROM samples
    LEFT JOIN (SELECT DISTINCT tree, sample_id, true AS placed_first FROM nodes WHERE NOT extra) USING (tree, sample_id)
    GROUP BY ALL
),
rated AS (
    SELECT tree, stage, outcome, fragile, mistakes
    FROM grades SEMI JOIN (FROM nodes WHERE NOT extra) USING (tree, sample_id)
),
graded AS (
    SELECT tree, stage, histogram(outcome) AS outcomes, count(fragile) AS probed, count(*) FILTER (fragile) AS fragile
    FROM rated GROUP BY ALL
),
wrong AS (
    SELECT tree, stage, histogram(mistake) AS mistakes
    FROM (SELECT tree, stage, unnest(mistakes) AS mistake FROM rated)
    GROUP BY ALL
),
mistaken AS (
    SELECT tree, stage, histogram(mistake) AS tool_mistakes
    FROM (SELECT tree, stage, unnest([turn.mistake FOR turn IN turns]) AS mistake FROM samples)
    GROUP BY ALL
),
flagged AS (
    SELECT tree, stage, histogram(flag) AS flags
    FROM (SELECT tree, stage, unnest(flags) AS flag FROM grades)
    GROUP BY ALL
)
SELECT placed.*, output, sampled.* EXCLUDE (tree, stage), graded.* EXCLUDE (tree, stage),
    mistakes, flags, tool_mistakes
FROM placed JOIN stages USING (stage) LEFT JOIN sampled USING (tree, stage) LEFT JOIN graded USING (tree, stage)
LEFT JOIN wrong USING (tree, stage) LEFT JOIN flagged USING (tree, stage) LEFT JOIN mistaken USING (tree, stage)
ORDER BY position
