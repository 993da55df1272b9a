-- Adds one stage's nodes, each with its share of the task and the answer that stands there.
INSERT INTO nodes BY NAME
SELECT
    node.*,
    coalesce(above.weight, 1) / count(*) OVER (PARTITION BY node.task_id, node.parent) AS weight,
    coalesce(own.sample_id, above.answer_id) AS answer_id,
    coalesce(own.correct, above.correct) AS correct,
    above.answer_id AS draft_id,
    above.correct AS draft_correct
FROM ({stored}) AS node
LEFT JOIN (FROM nodes WHERE tree = {tree}) AS above
    ON above.task_id = node.task_id AND above.path = node.parent
LEFT JOIN (FROM grades WHERE tree = {tree} AND stage = {stage} AND status IS NOT NULL) AS own
    ON own.sample_id = node.sample_id
