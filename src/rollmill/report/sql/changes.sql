-- The tasks whose score differs in each of the summary's comparisons. A score is a mean over training seeds.
WITH seeded AS (
    SELECT *, count(*) OVER (PARTITION BY pooled, split, greedy) AS seeds
    FROM (SELECT *, regexp_replace(round, '\.seed\d+$', '') AS pooled FROM trees WHERE split != 'train')
),
scored AS (
    SELECT seeded.*, task_id, if(EXISTS (FROM reward_scale), reward, accuracy) AS score
    FROM scores JOIN seeded USING (tree) WHERE is_final
),
means AS (
    SELECT pooled, arm, round_index, split, greedy, task_id, min(position) AS position, avg(score) AS score,
        arg_min(tree, (-score, md5(tree || task_id))) AS best, arg_min(tree, (score, md5(tree || task_id))) AS worst
    FROM scored GROUP BY pooled, arm, round_index, split, greedy, task_id HAVING count(*) = max(seeds)
)
SELECT
    later.pooled AS round, earlier.pooled AS against, split, greedy, task_id,
    if(later.score > earlier.score, 'improved', 'worsened') AS change, earlier.score AS before, later.score AS after,
    -- Of each side's seeds, the one that shows the change most.
    if(change = 'improved', later.best, later.worst) AS tree,
    if(change = 'improved', earlier.worst, earlier.best) AS against_tree
FROM means AS later JOIN means AS earlier USING (split, greedy, task_id)
WHERE earlier.position < later.position AND abs(later.score - earlier.score) > 1e-9 AND (
    earlier.round_index IN (0, later.round_index)
    OR (earlier.round_index = later.round_index - 1 AND earlier.arm IS NOT DISTINCT FROM later.arm)
)
