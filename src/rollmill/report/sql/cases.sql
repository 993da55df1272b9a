-- One row for each thing that a count in the report counts. `case_id` names the count.
WITH judged AS (
    SELECT node.*, verdict, node.sample_id IS NOT NULL AS ran
    FROM nodes AS node
    LEFT JOIN (SELECT tree, sample_id, verdict FROM grades WHERE verdict IS NOT NULL) USING (tree, sample_id)
    WHERE NOT node.extra
),
of_places AS (
    SELECT tree, task_id, stage AS subject, path, unnest([
        if(NOT ran, 'skipped', NULL),
        if(ran AND draft_correct, 'right_drafts', NULL),
        if(ran AND NOT draft_correct, 'wrong_drafts', NULL),
        if(correct AND NOT draft_correct, 'repaired', NULL),
        if(NOT correct AND draft_correct, 'broken', NULL),
        if(verdict = 'incorrect' AND draft_correct, 'false_alarms', NULL),
        if(verdict = 'correct' AND NOT draft_correct, 'misses', NULL),
        if(ran AND verdict IS NULL AND output = 'critique', 'no_verdict', NULL)
    ]) AS kind
    FROM judged JOIN stages USING (stage)
),
of_samples AS (
    SELECT tree, task_id, stage AS subject, sample_id, unnest(
        [{'kind': 'outcome', 'name': outcome}, {'kind': if(fragile, 'probed', NULL), 'name': 'fragile'}]
        || [{'kind': 'wrong_by', 'name': mistake} FOR mistake IN mistakes], recursive := true)
    FROM grades SEMI JOIN (FROM nodes WHERE NOT extra) USING (tree, sample_id)
    UNION ALL
    SELECT tree, task_id, stage, sample_id, 'cut_off', finish_reason
    FROM samples WHERE finish_reason NOT IN ('stop', 'submitted', 'content_filter')
    UNION ALL
    SELECT tree, task_id, stage, sample_id, 'mistake', unnest([turn.mistake FOR turn IN turns]) FROM samples
    UNION ALL
    SELECT tree, task_id, stage, sample_id, 'doubted', unnest(flags) FROM grades
),
of_pairs AS (
    SELECT pair.tree, pair.task_id, pair_set AS subject, chosen_id, rejected_id, unnest([
        'pairs',
        if(single_leaf, 'single_leaf', NULL),
        if(rejected.correct AND NOT chosen.correct, 'inverted', NULL),
        CASE sign(longer_by) WHEN 1 THEN 'chosen_longer' WHEN 0 THEN 'same_length' WHEN -1 THEN 'chosen_shorter' END
    ]) AS kind
    FROM pairs AS pair
    JOIN grades AS chosen ON chosen.tree = pair.tree AND chosen.sample_id = chosen_id
    JOIN grades AS rejected ON rejected.tree = pair.tree AND rejected.sample_id = rejected_id
),
of_choices AS (
    SELECT tree, task_id, stage AS subject, chosen_id AS sample_id, unnest([
        if(candidates > 1, 'contested', NULL),
        if(accuracy = 1 AND NOT vote, 'rescued', NULL),
        if(accuracy = 0 AND vote, 'spoiled', NULL)
    ]) AS kind
    FROM scores WHERE candidates IS NOT NULL
    UNION ALL
    SELECT tree, task_id, stage, min(sample_id), 'fallbacks'
    FROM grades JOIN stages USING (stage) WHERE output = 'choice'
    GROUP BY tree, task_id, stage, group_id HAVING count(choice) = 0
),
of_slices AS (
    SELECT tree, task_id, unnest([
        {'kind': 'tasks', 'name': NULL},
        {'kind': 'family', 'name': family},
        {'kind': if(difficulty IS NULL, NULL, 'difficulty'), 'name': difficulty},
        {'kind': if(shown.subject IS NULL, NULL, 'database'), 'name': shown.subject}
    ], recursive := true)
    FROM scores JOIN tasks USING (task_id) WHERE is_final
),
of_changes AS (
    SELECT round || '/' || split || if(greedy, '.greedy', '') AS scope, against AS subject, change AS kind, tree, task_id
    FROM changes
),
findings AS (
    SELECT task_id, split, 'excluded' AS kind, split_part(excluded, ':', 1) AS name FROM tasks WHERE excluded IS NOT NULL
    UNION ALL
    SELECT task_id, split, 'flagged', unnest(flags) FROM tasks WHERE excluded IS NULL
    UNION ALL
    SELECT task_id, split, 'withheld', NULL FROM tasks WHERE split = 'train' AND excluded IS NULL AND NOT trainable
),
-- The audit counts a task once, so it leads to the task's latest tree, a sampled one if there is any.
latest AS (
    SELECT task_id, arg_max(tree, (NOT trees.greedy, position)) AS tree
    FROM scores JOIN trees USING (tree) WHERE is_final GROUP BY task_id
),
every AS (
    FROM of_places
    UNION ALL BY NAME FROM of_samples WHERE name IS NOT NULL
    UNION ALL BY NAME FROM of_pairs
    UNION ALL BY NAME FROM of_choices
    UNION ALL BY NAME FROM of_slices
    UNION ALL BY NAME FROM of_changes
    UNION ALL BY NAME SELECT tree, task_id, sample_id, 'disputed' AS kind FROM disputed
    UNION ALL BY NAME FROM findings LEFT JOIN latest USING (task_id)
)
SELECT
    concat_ws(':', coalesce(every.scope, split, tree), subject, kind, name) AS case_id,
    coalesce(every.scope, split, tree) AS scope, subject, kind, name,
    tree, task_id, path, sample_id, chosen_id, rejected_id
FROM every WHERE kind IS NOT NULL
