-- The tasks of each tree whose final answers mostly agree on one wrong result. One sample is no agreement.
WITH wordings AS (
    SELECT leaf.tree, leaf.task_id, result_digest, sum(weight) AS weight,
        count(DISTINCT sample_id) AS samples, min(sample_id) AS sample_id
    FROM leaves AS leaf JOIN grades AS grade ON grade.tree = leaf.tree AND sample_id = final_id
    WHERE outcome = 'wrong' AND result_digest IS NOT NULL
    GROUP BY leaf.tree, leaf.task_id, result_digest, hash(answer)
),
agreed AS (
    SELECT tree, task_id, round(sum(weight), 9) AS share, sum(samples)::BIGINT AS samples,
        arg_min(sample_id, (-round(weight, 9), sample_id)) AS sample_id
    FROM wordings GROUP BY tree, task_id, result_digest
)
SELECT tree, task_id, db_id, question, evidence, gold_sql, gold_result, target_json,
    answer AS agreed_answer, preview AS agreed_result, share, samples, sample_id
FROM agreed JOIN grades USING (tree, task_id, sample_id) JOIN tasks USING (task_id)
WHERE share > 0.5 AND samples > 1 AND coalesce(shown.golds[1], target_json) IS NOT NULL
ORDER BY share DESC, task_id, tree
