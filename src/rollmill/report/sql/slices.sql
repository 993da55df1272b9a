-- Sums of task scores for each tree: whole, by stage, and by each trait of a task.
WITH labelled AS (
    SELECT scores.*, slice.trait, slice.label
    FROM scores JOIN tasks USING (task_id), unnest([
        {'trait': 'all', 'label': ''},
        {'trait': 'family', 'label': family},
        {'trait': 'difficulty', 'label': difficulty},
        {'trait': 'database', 'label': shown.subject}
    ]) AS slices (slice)
    WHERE is_final AND slice.label IS NOT NULL
    UNION ALL
    SELECT * REPLACE (if(is_first, draws, 0) AS draws), 'stage', stage FROM scores
)
SELECT
    tree, trait, label, draws, correct_draws,
    count(*) AS tasks,
    sum(accuracy) AS accuracy,
    sum(reward) AS reward,
    count(vote) AS voters,
    count(*) FILTER (vote) AS vote,
    count(*) FILTER (oracle) AS oracle
FROM labelled
GROUP BY ALL
ORDER BY tree, trait, label, draws, correct_draws
