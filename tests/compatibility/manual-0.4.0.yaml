# What the README, the docs and the examples of 0.4.0 show. It is a record: do not update it.

configs:
  config.yaml:
    output: results
    fuse: true
    data:
    - {split: train, path: demo/train.jsonl, databases: demo/databases, limit: 4}
    - {split: dev, path: demo/dev.jsonl, databases: demo/databases}
    models:
      small: {engine: transformers, model: HuggingFaceTB/SmolLM2-360M-Instruct}
    stages:
    - {name: planner, model: small, prompt: planner, k: 4, temperature: 0.8, top_p: 0.95, max_tokens: 96}
    - {name: validator, model: small, prompt: validator, output: critique, k: 2, temperature: 0.8, max_tokens: 48}
    - {name: fixer, model: small, prompt: fixer, k: 2, temperature: 0.8, top_p: 0.95, max_tokens: 64}
    pairs:
    - {name: planner-indep, stage: planner, signal: reward}
    - {name: planner-collab, stage: planner, signal: value}
    - {name: validator-collab, stage: validator, signal: value}
    - {name: fixer, stage: fixer, signal: reward}
    evaluation: {greedy: true, sampled: false}
  examples/agents/config.yaml:
    output: results/agents
    data:
    - {split: train, path: demo/train.jsonl, databases: demo/databases, family: sql-direct, limit: 3}
    - {split: train, path: examples/agents/questions.jsonl, databases: demo/databases, family: sql-explore}
    - {split: train, path: examples/agents/tasks.jsonl}
    models:
      small: {engine: transformers, model: HuggingFaceTB/SmolLM2-360M-Instruct}
    stages:
    - name: planner
      model: small
      prompt: planner
      families: [sql-direct]
      k: 2
      max_tokens: 96
    - name: explorer
      model: small
      prompt: sql-agent
      families: [sql-explore]
      k: 2
      max_turns: 3
      max_tokens: 96
    - {name: agent, model: small, prompt: bash-agent, environment: bash, k: 2, max_turns: 3, max_tokens: 96}
    grading: {timeout_s: 15}
    sandbox: {command_timeout_s: 15, max_output_bytes: 1000}
    exports:
      groups: [planner, explorer, agent]
  examples/bird.yaml:
    shards: 4
    fuse: true
    data:
    - {split: train, path: bird/train/train.json, databases: bird/train/train_databases}
    - {split: dev, path: bird/dev/dev.json, databases: bird/dev/dev_databases}
    schema_text: {max_tokens: 8192}
    grading: {rule: bird, timeout_s: 30, probes: 3}
    models:
      coder: {engine: vllm, model: Qwen/Qwen2.5-Coder-7B-Instruct, gpus: 1, context_length: 16384, command: vllm-env/bin/vllm serve}
    stages:
    - {name: planner, model: coder, prompt: planner, k: 4, max_k: 16, temperature: 0.7, top_p: 0.9}
    - {name: validator, model: coder, prompt: validator, output: critique, k: 2, max_k: 12, top_p: 0.9, max_tokens: 512}
    - {name: fixer, model: coder, prompt: fixer, k: 2, max_k: 12, top_p: 0.9, max_tokens: 512}
    pairs:
    - {name: planner-indep, stage: planner, signal: reward}
    - {name: planner-collab, stage: planner, signal: value, confidence: 0.95}
    - {name: validator-collab, stage: validator, signal: value, confidence: 0.95}
    - {name: fixer, stage: fixer, signal: reward}
  examples/gsm8k/config.yaml:
    environments:
      maths: {class: 'maths.py:Maths', mark: '####'}
    data:
    - {split: train, path: gsm8k/train.jsonl, environment: maths, limit: 16}
    - {split: test, path: gsm8k/test.jsonl, environment: maths, limit: 4}
    models:
      small: {engine: transformers, model: HuggingFaceTB/SmolLM2-360M-Instruct}
    stages:
    - {name: solver, model: small, prompt: solve.jinja, environment: maths, k: 4, max_tokens: 160}
    pairs:
    - {name: solver, stage: solver}
  examples/indep-vs-collab.yaml:
    output: results/indep-vs-collab
    shards: 4
    fuse: true
    data:
    - {split: train, path: bird/train/train.json, databases: bird/train/train_databases, sample: 4000}
    - {split: dev, path: bird/dev/dev.json, databases: bird/dev/dev_databases}
    models:
      coder: {engine: vllm, model: Qwen/Qwen2.5-Coder-1.5B-Instruct, gpus: 1, gpu_memory_share: 0.3, command: vllm-env/bin/vllm serve}
    stages:
    - {name: planner, model: coder, prompt: planner, k: 4, max_k: 16, temperature: 0.7, top_p: 0.9}
    - {name: validator, model: coder, prompt: validator, output: critique, k: 2, max_k: 12}
    - {name: fixer, model: coder, prompt: fixer, k: 2}
    pairs:
    - {name: planner-indep, stage: planner, signal: reward}
    - {name: planner-collab, stage: planner, signal: value, confidence: 0.95}
    - {name: fixer, stage: fixer, signal: reward}
    rounds: 3
    train:
      fixer: {method: orpo, data: fixer, completion_only: true, max_length: 8192, overlong: drop}
    arms:
      indep:
        planner: {method: orpo, data: planner-indep, completion_only: true, max_length: 8192, overlong: drop}
      collab:
        planner: {method: orpo, data: planner-collab, completion_only: true, max_length: 8192, overlong: drop}
    evaluation: {sampled: false}
  examples/modes/llama3-planner.yaml:
    preset: mats
    data:
    - {split: train, path: data/questions.json}
    models:
      planner: {engine: server, url: 'http://localhost:8100', served_name: planner, revision: sft-1, chat_format: llama3}
      fixer: {engine: server, url: 'http://localhost:8102', served_name: fixer, revision: sft-1}
    stages:
    - {name: planner, model: planner, prompt: planner, k: 4, top_p: 0.9}
    - {name: fixer, model: fixer, prompt: fixer, k: 2, top_p: 0.9}
    pairs:
    - {name: planner-collab, stage: planner, signal: value}
    - {name: fixer, stage: fixer, signal: reward}
  examples/modes/mixed-temperatures.yaml:
    preset: mats
    data:
    - {split: train, path: data/questions.json}
    models:
      planner: {engine: server, url: 'http://localhost:8100', served_name: planner, revision: sft-1}
    stages:
    - name: planner
      model: planner
      prompt: planner
      k: 4
      temperature: [0.5, 0.7, 1.0]
      top_p: 0.9
    pairs:
    - {name: planner-indep, stage: planner, signal: reward}
  examples/modes/no-validator.yaml:
    preset: mats
    data:
    - {split: train, path: data/questions.json}
    models:
      planner: {engine: server, url: 'http://localhost:8100', served_name: planner, revision: sft-1}
      fixer: {engine: server, url: 'http://localhost:8102', served_name: fixer, revision: sft-1}
    stages:
    - {name: planner, model: planner, prompt: planner, k: 4, top_p: 0.9}
    - {name: fixer, model: fixer, prompt: fixer, k: 2, top_p: 0.9}
    pairs:
    - {name: planner-collab, stage: planner, signal: value}
    - {name: fixer, stage: fixer, signal: reward}
  examples/modes/ready-prompts.yaml:
    preset: mats
    data:
    - {split: train, path: data/questions.json, prompts: data/prompts.jsonl}
    models:
      planner: {engine: server, url: 'http://localhost:8100', served_name: planner, revision: sft-1}
      fixer: {engine: server, url: 'http://localhost:8102', served_name: fixer, revision: sft-1}
    stages:
    - {name: planner, model: planner, prompt: planner, k: 4, top_p: 0.9}
    - {name: error-fixer, model: fixer, prompt: error-fixer, k: 2, when: draft.status != 'ok'}
    pairs:
    - {name: planner-indep, stage: planner, signal: reward}
  examples/modes/routed-fixers.yaml:
    preset: mats
    data:
    - {split: train, path: data/questions.json}
    models:
      planner: {engine: server, url: 'http://localhost:8100', served_name: planner, revision: sft-1}
      validator: {engine: server, url: 'http://localhost:8101', served_name: validator, revision: sft-1}
      fixer: {engine: server, url: 'http://localhost:8102', served_name: fixer, revision: sft-1}
    stages:
    - {name: planner, model: planner, prompt: planner, k: 4, top_p: 0.9}
    - {name: validator, model: validator, prompt: unified-validator, output: critique, k: 2, top_p: 0.9}
    - {name: error-fixer, model: fixer, prompt: error-fixer, k: 2, when: planner.status != 'ok'}
    - {name: semantic-fixer, model: fixer, prompt: semantic-fixer, k: 2, when: planner.status == 'ok' and validator.verdict == 'incorrect'}
    pairs:
    - {name: planner-collab, stage: planner, signal: value}
    - {name: error-fixer, stage: error-fixer, signal: reward}
    - {name: semantic-fixer, stage: semantic-fixer, signal: reward}
  examples/modes/specialists-crossed.yaml:
    preset: mats
    data:
    - {split: train, path: data/questions.json}
    models:
      planner: {engine: server, url: 'http://localhost:8100', served_name: planner, revision: sft-1}
      validator_sel: {engine: server, url: 'http://localhost:8103', served_name: validator_sel, revision: sft-1}
      validator_cond: {engine: server, url: 'http://localhost:8104', served_name: validator_cond, revision: sft-1}
      fixer: {engine: server, url: 'http://localhost:8102', served_name: fixer, revision: sft-1}
    stages:
    - {name: planner, model: planner, prompt: planner, k: 4, top_p: 0.9}
    - {name: validator_sel, model: validator_sel, prompt: validator, output: critique, section: select, k: 2}
    - {name: validator_cond, model: validator_cond, prompt: validator, output: critique, section: condition, k: 2}
    - {name: fixer, model: fixer, prompt: fixer, k: 2, top_p: 0.9}
    pairs:
    - {name: planner-collab, stage: planner, signal: value}
    - {name: select, stage: validator_sel, signal: value}
    - {name: condition, stage: validator_cond, signal: value}
    - {name: fixer, stage: fixer, signal: reward}
  examples/modes/specialists-paired.yaml:
    preset: mats
    data:
    - {split: train, path: data/questions.json}
    models:
      planner: {engine: server, url: 'http://localhost:8100', served_name: planner, revision: sft-1}
      validator_sel: {engine: server, url: 'http://localhost:8103', served_name: validator_sel, revision: sft-1}
      validator_cond: {engine: server, url: 'http://localhost:8104', served_name: validator_cond, revision: sft-1}
      fixer: {engine: server, url: 'http://localhost:8102', served_name: fixer, revision: sft-1}
    stages:
    - {name: planner, model: planner, prompt: planner, k: 4, top_p: 0.9}
    - {name: validator_sel, model: validator_sel, prompt: validator, output: critique, section: select, k: 2}
    - {name: validator_cond, model: validator_cond, prompt: validator, output: critique, section: condition, k: 2, paired_with: validator_sel}
    - {name: fixer, model: fixer, prompt: fixer, k: 2, top_p: 0.9}
    pairs:
    - {name: planner-collab, stage: planner, signal: value}
    - {name: select, stage: validator_sel, signal: value}
    - {name: condition, stage: validator_cond, signal: value}
    - {name: fixer, stage: fixer, signal: reward}
  examples/modes/unified-validator.yaml:
    preset: mats
    data:
    - {split: train, path: data/questions.json}
    models:
      planner: {engine: server, url: 'http://localhost:8100', served_name: planner, revision: sft-1}
      validator: {engine: server, url: 'http://localhost:8101', served_name: validator, revision: sft-1}
      fixer: {engine: server, url: 'http://localhost:8102', served_name: fixer, revision: sft-1}
    stages:
    - {name: planner, model: planner, prompt: planner, k: 4, top_p: 0.9}
    - {name: validator, model: validator, prompt: unified-validator, output: critique, k: 2, top_p: 0.9}
    - {name: fixer, model: fixer, prompt: fixer, k: 1, top_p: 0.9}
    pairs:
    - {name: planner-indep, stage: planner, signal: reward}
    - {name: planner-collab, stage: planner, signal: value}
    - {name: validator-collab, stage: validator, signal: value}
    - {name: fixer, stage: fixer, signal: reward, within: draft}
  examples/reasoning_gym/config.yaml:
    environments:
      gym: {class: 'gym.py:Gym'}
    data:
    - {split: train, path: train.jsonl, environment: gym}
    models:
      small: {engine: transformers, model: HuggingFaceTB/SmolLM2-360M-Instruct}
    stages:
    - {name: solver, model: small, prompt: ask.jinja, environment: gym, k: 4, max_tokens: 256}
    pairs:
    - {name: solver, stage: solver}
  examples/replay/config.yaml:
    output: results/replay
    data:
    - {split: train, path: demo/train.jsonl, databases: demo/databases, limit: 4}
    models:
      old: {engine: replay, path: examples/replay/replies.jsonl}
    stages:
    - {name: planner, model: old, prompt: planner, k: 4}
    pairs:
    - {name: planner, stage: planner}
    exports:
      sft: [planner]
  examples/selector/config.yaml:
    output: results/selector
    data:
    - {split: train, path: demo/train.jsonl, databases: demo/databases, limit: 3}
    - {split: dev, path: demo/dev.jsonl, databases: demo/databases}
    models:
      old: {engine: replay, path: examples/selector/replies.jsonl}
      small: {engine: transformers, model: HuggingFaceTB/SmolLM2-135M-Instruct}
    stages:
    - {name: planner, model: old, prompt: planner, k: 4}
    - {name: selector, model: small, prompt: selector, output: choice, max_candidates: 3, temperature: 0, max_tokens: 16}
    pairs:
    - {name: selector, stage: selector}
    exports:
      sft: [selector]
  examples/spider.yaml:
    output: results/spider
    shards: 2
    data:
    - {split: train, path: spider/train_spider.json, databases: spider/database}
    - {split: dev, path: spider/dev.json, databases: spider/database}
    schema_text: {max_tokens: 4096}
    grading: {rule: spider, timeout_s: 30, probes: 3}
    models:
      coder: {engine: vllm, model: Qwen/Qwen2.5-Coder-7B-Instruct, gpus: 1, context_length: 8192, command: vllm-env/bin/vllm serve}
    stages:
    - {name: planner, model: coder, prompt: planner, k: 4, temperature: 0.7, top_p: 0.9}
    - {name: validator, model: coder, prompt: validator, output: critique, k: 2, top_p: 0.9, max_tokens: 512}
    - {name: fixer, model: coder, prompt: fixer, k: 2, top_p: 0.9, max_tokens: 512}
    pairs:
    - {name: planner-indep, stage: planner, signal: reward}
    - {name: planner-collab, stage: planner, signal: value}
    - {name: validator-collab, stage: validator, signal: value}
    - {name: fixer, stage: fixer, signal: reward}
  examples/sums/config.yaml:
    environments:
      maths: {class: 'maths.py:Maths'}
    data:
    - {split: train, path: sums.jsonl, environment: maths}
    models:
      small: {engine: transformers, model: HuggingFaceTB/SmolLM2-135M-Instruct}
    stages:
    - {name: solver, model: small, prompt: solve.jinja, environment: maths, k: 4, max_tokens: 48}
    pairs:
    - {name: solver, stage: solver}
  examples/teacher/config.yaml:
    output: results/teacher
    data:
    - {split: train, path: demo/train.jsonl, databases: demo/databases}
    models:
      teacher:
        engine: server
        api: chat
        url: https://api.example.com/v1
        served_name: big
        revision: june
        api_key_env: TEACHER_API_KEY
        extra_body: {reasoning_effort: low}
        requests_per_minute: 500
        price: {input: 2.5, output: 10}
        max_cost: 1
    stages:
    - {name: planner, model: teacher, prompt: planner, k: 2, max_tokens: 4096}
    exports:
      sft: [planner]
  examples/tools/config.yaml:
    environments:
      shop: {class: 'shop.py:Shop'}
    data:
    - {split: train, path: orders.jsonl, environment: shop}
    models:
      small: {engine: transformers, model: Qwen/Qwen2.5-0.5B-Instruct}
    stages:
    - {name: clerk, model: small, prompt: ask.jinja, environment: shop, k: 4, max_turns: 5, max_tokens: 256}
    pairs:
    - {name: clerk, stage: clerk}
    exports:
      sft: [clerk]

fragments:
  docs/agents.md 1:
    data:
    - {split: train, path: examples/agents/tasks.jsonl}
    models:
      small: {engine: transformers, model: HuggingFaceTB/SmolLM2-360M-Instruct}
    stages:
    - {name: agent, model: small, prompt: bash-agent, environment: bash, k: 4, max_turns: 10}
  docs/benchmarks/sandbox.md 1:
    data:
    - {split: train, path: examples/agents/tasks.jsonl, limit: 4}
    models:
      small: {engine: transformers, model: HuggingFaceTB/SmolLM2-135M-Instruct}
    stages:
    - {name: agent, model: small, prompt: bash-agent, environment: bash, k: 2, max_turns: 3, max_tokens: 48}
    sandbox: {max_output_bytes: 400}
  docs/configuration.md 1:
    output: results
    data:
    - {split: train, path: questions.csv, databases: shop.db, sample: 200}
    grading: {rule: bird}
    models:
      coder: {engine: vllm, model: Qwen/Qwen2.5-Coder-7B-Instruct}
    stages:
    - {name: planner, model: coder, prompt: planner, k: 4, temperature: 0.7, max_tokens: 512}
    pairs:
    - {name: planner, stage: planner}
  docs/engines.md 1:
    models:
      small: {engine: transformers, model: HuggingFaceTB/SmolLM2-360M-Instruct}
      coder: {engine: vllm, model: Qwen/Qwen2.5-Coder-7B-Instruct, adapter: checkpoints/planner-lora, gpus: 2, context_length: 16384, command: vllm-env/bin/vllm serve, args: --max-num-seqs 256}
      critic:
        engine: server
        url: ['http://node1:8101', 'http://node2:8101']
        served_name: validator
        revision: sft-1
        model: checkpoints/validator
        api_key_env: VLLM_API_KEY
  docs/environments.md 1:
    environments:
      maths: {class: 'maths.py:Maths'}
    data:
    - {split: train, path: sums.jsonl, environment: maths}
    models:
      small: {engine: transformers, model: HuggingFaceTB/SmolLM2-135M-Instruct}
    stages:
    - {name: solver, model: small, prompt: solve.jinja, environment: maths, k: 4, max_tokens: 48}
    pairs:
    - {name: solver, stage: solver}
  docs/evaluation.md 1:
    data:
    - {split: train, path: demo/train.jsonl, databases: demo/databases}
    - {split: dev, path: demo/dev.jsonl, databases: demo/databases}
    evaluation: {greedy: true}
  docs/exports.md 1:
    exports:
      sft: [planner, fixer]
      gold_sft: [planner]
      kto: [planner]
      groups: [planner]
      tinker: true
      mixed_only: true
  docs/grading.md 1:
    grading: {rule: spider}
  docs/grading.md 2:
    grading: {rule: spider, suite: true, probes: 3}
  docs/migrating.md 1:
    models:
      planner: {engine: vllm, model: checkpoints/planner, chat_format: qwen}
  docs/pipelines.md 1:
    stages:
    - {name: planner, model: small, prompt: planner, k: 2}
    - {name: validator, model: small, prompt: validator, output: critique, k: 2}
    - {name: fixer, model: small, prompt: fixer, k: 2}
    pairs:
    - {name: planner-indep, stage: planner, signal: reward}
    - {name: planner-collab, stage: planner, signal: value}
    - {name: validator-collab, stage: validator, signal: value}
    - {name: fixer, stage: fixer, signal: reward}
  docs/pipelines.md 2:
    stages:
    - {name: planner, model: small, prompt: planner, k: 4}
    - {name: validator, model: small, prompt: validator, output: critique, k: 2}
    - {name: fixer, model: small, prompt: fixer, k: 2, when: draft.status != 'ok' or critique.verdict == 'incorrect'}
  docs/pipelines.md 3: {fuse: true}
  docs/replay.md 1:
    models:
      old: {engine: replay, path: replies.jsonl}
    stages:
    - {name: planner, model: old, prompt: planner, k: 4}
    pairs:
    - {name: planner, stage: planner}
  docs/replay.md 2:
    models:
      old: {engine: replay, path: replies.jsonl}
      coder: {engine: vllm, model: Qwen/Qwen2.5-Coder-0.5B-Instruct}
    stages:
    - {name: planner, model: old, prompt: planner, k: 4}
    - {name: fixer, model: coder, prompt: fixer, k: 2}
  docs/sampling.md 1:
    fuse: true
    stages:
    - {name: planner, model: small, prompt: planner, k: 4, max_k: 16}
    - {name: validator, model: small, prompt: validator, output: critique, k: 2}
    - {name: fixer, model: small, prompt: fixer, k: 2, max_k: 12}
    pairs:
    - {name: planner-indep, stage: planner, signal: reward}
    - {name: validator-collab, stage: validator, signal: value, confidence: 0.95}
  docs/sampling.md 2:
    fuse: true
    budget: {samples: 50000}
    stages:
    - {name: planner, model: small, prompt: planner, k: 2, max_k: 32}
  docs/selector.md 1:
    stages:
    - {name: planner, model: coder, prompt: planner, k: 10}
    - {name: selector, model: judge, prompt: selector, output: choice, max_candidates: 3, temperature: 0, max_tokens: 16}
  docs/selector.md 2:
    stages:
    - {name: planner, model: coder, prompt: planner, k: 10}
    - {name: selector, model: judge, prompt: selector, output: choice, temperature: 0, max_tokens: 16}
    pairs:
    - {name: picks, stage: selector}
    exports:
      sft: [selector]
    rounds: 2
    train:
      selector: {method: sft}
  docs/tasks.md 1:
    data:
    - {split: train, path: spider/train_spider.json, databases: spider/database, sample: 1000}
    - {split: dev, path: bird/dev.json, databases: bird/dev_databases}
    - {split: mine, path: questions.csv, databases: shop.db}
  docs/tasks.md 2:
    data:
    - split: train
      path: mine.json
      databases: databases
      fields: {question: Paraphrase, db_id: catalog, sql: label.text}
  docs/tasks.md 3:
    audit: {corrections: corrections.csv}
  docs/tasks.md 4:
    schema_text: {max_columns: 40}
  docs/teachers.md 1:
    models:
      teacher:
        engine: server
        api: chat
        url: https://api.example.com/v1
        served_name: big
        revision: june
        api_key_env: TEACHER_API_KEY
        extra_body: {reasoning_effort: low}
        requests_per_minute: 500
        price: {input: 2.5, output: 10}
        max_cost: 1
    stages:
    - {name: planner, model: teacher, prompt: planner, k: 2, max_tokens: 4096}
    exports:
      sft: [planner]
  docs/tools.md 1:
    stages:
    - {name: agent, model: small, prompt: sql-agent, max_turns: 6, tools: true}
  docs/training.md 1:
    rounds: 3
    warm_start:
      planner: {method: sft}
    train:
      planner: {method: orpo, data: planner-collab, completion_only: true}
      fixer: {method: dpo, data: fixer, weights: full}
  docs/training.md 2:
    data:
    - {split: train, path: first.json, databases: db, family: warm}
    - {split: train, path: second.json, databases: db, family: explore}
    - {split: dev, path: dev.json, databases: db, family: dev}
    stages:
    - name: planner
      model: coder
      prompt: planner
      k: 4
      families: [explore, dev]
    warm_start:
      planner:
        method: sft
        families: [warm]
  docs/training.md 3:
    arms:
      indep:
        planner: {method: orpo, data: planner-indep}
      collab:
        planner: {method: orpo, data: planner-collab}
  docs/training.md 4:
    train:
      planner: {method: orpo, data: planner-collab, gpus: 4, command: 'torchrun --nproc-per-node {gpus} orpo.py --model {model} --data {data} --out {output}'}
  docs/tutorial.md 1:
    data:
    - {split: train, path: questions.csv, databases: shop.db}
    models:
      small: {engine: transformers, model: HuggingFaceTB/SmolLM2-360M-Instruct}
    stages:
    - {name: planner, model: small, prompt: planner, k: 4, max_tokens: 128}
    pairs:
    - {name: planner, stage: planner, signal: reward}

commands:
- rollmill sql "SELECT (SELECT count(sample_id) FROM nodes) AS nodes, (SELECT count(*) FROM samples) AS samples"
- rollmill init
- rollmill doctor --cluster
- rollmill estimate
- rollmill run --profile profiles/slurm
- rollmill status
- rollmill doctor
- rollmill run
- rollmill run report
- rollmill sql "SELECT round, stage, kind, count(*) FROM grades, unnest(mistakes) AS found(kind) GROUP BY ALL"
- rollmill sql "FROM disputed" --format csv
- rollmill compare before after
- rollmill compare before after --format json
- rollmill sql -r after --format csv "ATTACH 'before/results.duckdb' AS earlier (READ_ONLY); SELECT tree, task_id, a.accuracy AS a, b.accuracy AS b FROM earlier.scores AS a JOIN scores AS b USING (tree,
  task_id, is_final) WHERE is_final AND a.accuracy <> b.accuracy"
- rollmill sql "SELECT DISTINCT task_id FROM cases WHERE case_id = 'round0/dev:fixer:broken'" --format csv
- rollmill check-export results/export/round0/pairs/planner-indep.jsonl --model MODEL --trainer dpo --max-length 1024
- rollmill grade pairs.jsonl --databases spider/database --rule spider --out graded.jsonl
- rollmill grade predict_dev.json --data bird/dev.json --databases bird/dev_databases --out graded.jsonl
- rollmill grade pred.txt --data spider/dev.json --databases spider/database --rule spider --drop-distinct
- rollmill grade replies.jsonl --extract --data bird/dev.json --databases bird/dev_databases --out graded.jsonl
- rollmill templates --mats prompts
- rollmill rollouts --input_file train.json --output_file rollouts.jsonl --planner_host http://localhost:8100 --validator_host http://localhost:8101 --fixer_host http://localhost:8102 --K 4 --K_val 2 --K_fix
  1 --temperature 0.7 --top_p 0.9 --seed 100 --prompt_dir prompts --revision sft-1 --split train
- rollmill run --configfile mine.yaml
- rollmill parity --model path/to/model --trace trace.jsonl
- rollmill sql
- rollmill sql "FROM tasks LIMIT 3" -r other/results
- rollmill sql - --format csv
- rollmill run --configfile examples/replay/config.yaml
- rollmill run prepare
- rollmill run -n
- rollmill run --forcerun grade
- rollmill run results/round0/train/stages/planner/grades/0.parquet
- rollmill cache
- rollmill cache prune
- rollmill cache prune --older-than 30 --dry-run
- rollmill try
- rollmill init my-run --example environment
- rollmill run --configfile examples/selector/config.yaml
- rollmill estimate --configfile examples/teacher/config.yaml
- rollmill run --configfile examples/teacher/config.yaml
- rollmill sql "SELECT question, excluded, flags FROM tasks"

queries:
- |
  SELECT tree, stage, avg(accuracy) AS accuracy, avg(oracle::INT) AS oracle
  FROM scores GROUP BY ALL ORDER BY tree, stage
- |
  SELECT tree, count(*) AS tasks, avg(accuracy) AS accuracy
  FROM scores JOIN tasks USING (task_id)
  WHERE is_final AND flags = [] GROUP BY tree
- |
  SELECT new.round, task_id, question
  FROM scores AS old JOIN scores AS new USING (task_id, stage, greedy) JOIN tasks USING (task_id)
  WHERE old.round = 'round0' AND new.round LIKE 'round1%' AND greedy AND new.is_final
    AND new.accuracy < old.accuracy
- |
  SELECT stage, split_part(error, ':', 1) AS kind, count(*) AS samples, any_value(answer) AS example
  FROM grades WHERE status = 'error' GROUP BY ALL ORDER BY samples DESC
- |
  SELECT kind, count(*) AS samples, first({'answer': answer, 'gold': gold_sql}) AS example
  FROM grades JOIN tasks USING (task_id), unnest(mistakes) AS found(kind)
  GROUP BY kind ORDER BY samples DESC
- |
  SELECT node.tree, node.task_id, node.path, draft.answer AS draft, fix.answer AS fix
  FROM nodes AS node
  JOIN grades AS draft ON (draft.tree, draft.sample_id) = (node.tree, node.draft_id)
  JOIN grades AS fix ON (fix.tree, fix.sample_id) = (node.tree, node.answer_id)
  WHERE node.draft_correct AND NOT node.correct
- |
  SELECT tree, stage, draft_correct, verdict, count(*) AS critiques
  FROM nodes JOIN grades USING (tree, stage, sample_id) JOIN stages USING (stage)
  WHERE output = 'critique' GROUP BY ALL ORDER BY ALL
- |
  SELECT pair_set, pairs.task_id, margin, chosen.answer AS chosen, rejected.answer AS rejected
  FROM pairs
  JOIN grades AS chosen ON (chosen.tree, chosen.sample_id) = (pairs.tree, chosen_id)
  JOIN grades AS rejected ON (rejected.tree, rejected.sample_id) = (pairs.tree, rejected_id)
  WHERE rejected.correct AND NOT chosen.correct
- |
  SELECT tree, stage, avg(samples) AS samples, avg(answers) AS distinct_answers
  FROM (
      SELECT tree, stage, group_id, count(*) AS samples, count(DISTINCT answer) AS answers
      FROM grades WHERE status IS NOT NULL GROUP BY ALL
  ) GROUP BY ALL
- |
  SELECT split, excluded, count(*) AS tasks FROM tasks WHERE excluded IS NOT NULL GROUP BY ALL
- |
  SELECT stage, task_id, length(text) AS characters, text FROM prompt_texts ORDER BY characters DESC LIMIT 5
- |
  SELECT config ->> '$.stages[0].temperature' AS temperature FROM run

files:
  maths.py: |
    import re

    from rollmill import Environment


    class Maths(Environment):
        def extract(self, reply):
            numbers = re.findall(r"-?\d+", reply)
            return int(numbers[-1]) if numbers else None

        def score(self, task, answer):
            return float(answer == int(task.target["answer"]))
  guess.py: |
    from contextlib import asynccontextmanager

    from rollmill import Environment
    from rollmill.environments.base import Session, Step


    class Hints(Session):
        def __init__(self, number):
            self.number = number

        async def step(self, reply):
            guess = int(reply) if reply.isdecimal() else 0
            hint = "Higher." if guess < self.number else "Lower." if guess > self.number else None
            return Step(action=reply, observation=hint)


    class Guess(Environment):
        @asynccontextmanager
        async def session(self, task):
            yield Hints(task.target["answer"])

        def score(self, task, answer):
            return float(answer == str(task.target["answer"]))
  in_sandbox.py: |
    from rollmill import Environment, run_in_sandbox


    class Python(Environment):
        def score(self, task, answer):
            files = {"solution.py": answer, "main.py": "from solution import *\nprint(solve())"}
            result = run_in_sandbox("python main.py", files, timeout_s=5, sandbox=self.setup.sandbox)
            return float(result.succeeded and result.output.strip() == task.target["output"])
  from_python.py: |
    import rollmill
    from maths import Maths

    tasks = rollmill.read_tasks("sums.jsonl", environment=Maths())
    rollmill.TaskRewarder(tasks)(completions=["It is 7."], task_id=[tasks[0].task_id])  # [1.0]

    results = rollmill.run("config.yaml")
    results.sql("SELECT avg(accuracy) FROM scores")
  with_tools.py: |
    from rollmill import Environment


    def multiply(a: int, b: int) -> int:
        """Multiplies two whole numbers."""
        return a * b


    class Sums(Environment):
        def tools(self, task):
            return [multiply]

        def score(self, task, answer):
            return float(str(task.target["answer"]) in answer.split())
  tutorial.py: |
    from rollmill import TaskRewarder, load_tasks

    tasks = load_tasks("results", "train")
    reward = TaskRewarder(tasks)
    assert reward(completions=["SELECT 2.5"], task_id=[tasks[0].task_id]) == [1.0]
  query.py: |
    from rollmill.report import Results

    frame = Results("results").sql("SELECT tree, avg(accuracy) FROM scores WHERE is_final GROUP BY tree")
  fixer.jinja: |
    {{ schema }}

    Question: {{ question }}
    Query: {{ draft.sql }}
    Review: {{ critique }}

    Write the final SQLite query.
  selector.jinja: |
    {{ question }}
    {% for candidate in candidates %}
    {{ loop.index }}. {{ candidate.answer }} gave {{ candidate.result }}
    {% endfor %}
    Reply with the number of the best one.
  solve.jinja: |
    {{ question }} End your reply with the number.
  sums.jsonl: |
    {"question": "Ann has 3 pears and buys 4 more. How many has she?", "answer": 7}
    {"question": "What is 12 times 12?", "answer": 144}
    {"question": "A box holds 6 eggs. How many eggs are in 7 boxes?", "answer": 42}
    {"question": "Tom had 15 marbles and lost 6. How many are left?", "answer": 9}
