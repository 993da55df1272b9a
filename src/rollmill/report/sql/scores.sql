-- One row for each task of a tree and each stage that answers.
INSERT INTO scores BY NAME
-- `place` is the order of the tree: of two results with equal support, the earlier wins the vote.
WITH results AS (
    SELECT
        task_id, stage,
        sum(weight) AS weight,
        sum(weight * correct::INTEGER) AS correct_weight,
        sum(weight * reward) AS reward_weight,
        if(result IS NULL, 0, round(sum(weight) * 1e9))::BIGINT AS support,
        min(place) - (support << 32) AS rank,
        arg_min(answer_id, place) AS answer_id,
        arg_min(correct, place) AS correct
    FROM placed
    WHERE stage IN (SELECT stage FROM stages WHERE output = 'answer')
    GROUP BY task_id, stage, result
),
totals AS (
    SELECT
        task_id, stage,
        round(sum(correct_weight) / sum(weight), 12) AS accuracy,
        round(sum(reward_weight) / sum(weight), 12) AS reward,
        sum(correct_weight) > 0 AS oracle,
        arg_min(correct, rank) AS vote,
        arg_min(answer_id, rank) AS voted_id
    FROM results
    GROUP BY task_id, stage
),
-- Only a first stage's samples are independent, and only those of one temperature are alike.
draws AS (
    SELECT node.task_id, sample.temperature, count(*) AS draws, count_if(node.correct) AS correct_draws
    FROM placed AS node JOIN {samples} AS sample USING (sample_id)
    WHERE node.parent IS NULL
    GROUP BY node.task_id, sample.temperature
    QUALIFY sample.temperature = max(sample.temperature) OVER (PARTITION BY node.task_id)
)
SELECT
    {labels},
    task_id, stage, accuracy, reward, oracle,
    if(environment = 'sql', vote, NULL) AS vote,
    if(environment = 'sql', voted_id, NULL) AS voted_id,
    position = min(position) OVER (PARTITION BY task_id) AS is_first,
    position = max(position) OVER (PARTITION BY task_id) AS is_final,
    draws, correct_draws
FROM totals JOIN stages USING (stage) JOIN draws USING (task_id)
