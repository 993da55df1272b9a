-- One row for each task of a tree and each stage that answers.
INSERT INTO scores BY NAME
WITH answers AS (
    SELECT
        node.task_id, node.stage, node.weight, node.answer_id, grade.correct, grade.reward,
        if(grade.status = 'ok', grade.result_digest, NULL) AS result,
        -- Sorts as the tree is ordered. Of two equal results the earlier wins the vote.
        [coalesce(try_cast(step AS INTEGER), 0) FOR step IN string_split(node.path, '.')] AS place
    FROM nodes AS node
    JOIN (FROM grades WHERE tree = {tree}) AS grade ON grade.sample_id = node.answer_id
    WHERE node.tree = {tree} AND node.stage IN (SELECT stage FROM stages WHERE output = 'answer')
),
results AS (
    SELECT
        task_id, stage,
        sum(weight) AS weight,
        sum(weight * correct::INTEGER) AS correct_weight,
        sum(weight * reward) AS reward_weight,
        if(result IS NULL, 0, round(sum(weight), 9)) AS support,
        min(place) AS place,
        arg_min(answer_id, place) AS answer_id,
        arg_min(correct, place) AS correct
    FROM answers
    GROUP BY task_id, stage, result
),
totals AS (
    SELECT
        task_id, stage,
        round(sum(correct_weight) / sum(weight), 12) AS accuracy,
        round(sum(reward_weight) / sum(weight), 12) AS reward,
        sum(correct_weight) > 0 AS oracle,
        arg_min(correct, (-support, place)) AS vote,
        arg_min(answer_id, (-support, place)) AS voted_id
    FROM results
    GROUP BY task_id, stage
),
-- Only a first stage's samples are independent, and only those of one temperature are alike.
draws AS (
    SELECT node.task_id, sample.temperature, count(*) AS draws, count_if(node.correct) AS correct_draws
    FROM nodes AS node
    JOIN (FROM samples WHERE tree = {tree}) AS sample USING (sample_id)
    WHERE node.tree = {tree} AND node.parent IS NULL
    GROUP BY node.task_id, sample.temperature
    QUALIFY sample.temperature = max(sample.temperature) OVER (PARTITION BY node.task_id)
)
SELECT
    {labels},
    totals.* REPLACE (if(environment = 'sql', vote, NULL) AS vote, if(environment = 'sql', voted_id, NULL) AS voted_id),
    position = min(position) OVER (PARTITION BY task_id) AS is_first,
    position = max(position) OVER (PARTITION BY task_id) AS is_final,
    draws, correct_draws
FROM totals JOIN stages USING (stage) JOIN draws USING (task_id)
