-- Each task's final score with its cluster of paraphrases.
CREATE TEMP TABLE clustered AS
SELECT tree, task_id, accuracy, reward, coalesce(cluster, task_id) AS cluster
FROM scores JOIN tasks USING (task_id)
WHERE is_final
