-- Adds one stage's nodes, each with its share of the task and the answer that stands there.
INSERT INTO placed BY NAME
WITH node AS (SELECT *, file_row_number AS place FROM {nodes}),
siblings AS (SELECT task_id, coalesce(parent, '') AS parent, count(*) AS count FROM node GROUP BY ALL)
SELECT
    node.*,
    coalesce(above.weight, 1) / siblings.count AS weight,
    coalesce(own.sample_id, above.answer_id) AS answer_id,
    coalesce(own.correct, above.correct) AS correct,
    coalesce(own.reward, above.reward) AS reward,
    CASE WHEN own.sample_id IS NULL THEN above.result WHEN own.status = 'ok' THEN own.result_digest END AS result,
    above.answer_id AS draft_id,
    above.correct AS draft_correct
FROM node
JOIN siblings ON siblings.task_id = node.task_id AND siblings.parent = coalesce(node.parent, '')
LEFT JOIN placed AS above ON above.task_id = node.task_id AND above.path = node.parent
LEFT JOIN (FROM {grades} WHERE status IS NOT NULL) AS own ON own.sample_id = node.sample_id
