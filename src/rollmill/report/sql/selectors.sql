-- Figures for each selector of each tree, over the tasks that it takes.
WITH scored AS (
    SELECT
        tree, stage,
        count(*) AS tasks,
        round(avg(correct_draws / draws), 12) AS pass_at_1,
        if(count(vote) = count(*), round(avg(vote::INTEGER), 12), NULL) AS vote,
        round(avg(accuracy), 12) AS accuracy,
        round(avg(oracle::INTEGER), 12) AS oracle,
        count(*) FILTER (candidates > 1) AS contested,
        count(*) FILTER (accuracy = 1 AND NOT scores.vote) AS rescued,
        count(*) FILTER (accuracy = 0 AND scores.vote) AS spoiled
    FROM scores
    WHERE candidates IS NOT NULL
    GROUP BY tree, stage
),
matches AS (
    -- Replies to one prompt are not independent, so a position is counted once a match, by the first
    -- reply that names one.
    SELECT tree, nodes.stage, len(any_value(candidates)) AS shown, arg_min(choice, sample_id) AS choice
    FROM nodes JOIN (SELECT tree, sample_id, choice FROM grades) USING (tree, sample_id)
    WHERE len(candidates) > 0
    GROUP BY tree, nodes.stage, group_id
),
played AS (
    SELECT tree, stage, count(*) AS matches, count(*) - count(choice) AS fallbacks
    FROM matches
    GROUP BY ALL
),
places AS (
    SELECT
        tree, stage, position,
        count(*) FILTER (choice = position) AS chosen,
        sum(1 / shown) AS expected,
        sum((1 - 1 / shown) / shown) AS variance
    FROM matches, unnest(range(1, shown + 1)) AS shown_places (position)
    WHERE choice IS NOT NULL
    GROUP BY ALL
),
listed AS (
    SELECT tree, stage, list(struct_pack(position, chosen, expected, variance) ORDER BY position) AS positions
    FROM places
    GROUP BY ALL
)
SELECT scored.*, coalesce(matches, 0) AS matches, coalesce(fallbacks, 0) AS fallbacks, positions
FROM scored JOIN stages USING (stage) LEFT JOIN played USING (tree, stage) LEFT JOIN listed USING (tree, stage)
ORDER BY stages.position
