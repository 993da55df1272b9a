-- Each task's final score with its cluster: the tasks that ask one database for one gold query.
CREATE TEMP TABLE clustered AS
SELECT tree, task_id, accuracy, cluster
FROM scores JOIN (
    SELECT task_id, hash(db_id, coalesce(lower(regexp_replace(gold_sql, '[\s;]+', '', 'g')), task_id)) AS cluster
    FROM tasks
) USING (task_id)
WHERE is_final
