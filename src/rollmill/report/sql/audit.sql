SELECT
    split,
    count(*) AS tasks,
    count(*) - count(excluded) AS runnable,
    count(*) FILTER (trainable) AS trainable,
    coalesce(histogram(split_part(excluded, ':', 1)), MAP {}) AS excluded,
    coalesce(list_histogram(flatten(list(flags) FILTER (excluded IS NULL))), MAP {}) AS flagged,
    count(gold_columns_kept) AS gold_columns_checked,
    count(*) FILTER (gold_columns_kept) AS gold_columns_kept
FROM tasks
GROUP BY split
