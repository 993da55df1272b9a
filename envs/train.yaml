# rollmill.yaml with torch and the trainers, for the jobs that train or that hold a `transformers` model.
name: rollmill-train
channels: [conda-forge]
dependencies:
  - python=3.11
  - pip
  - bubblewrap  # the sandbox of bash agents
  - git
  - graphviz  # draws the output of --dag
  - pip:
      - aiohttp==3.14.5
      - cloudpickle==3.1.3
      - duckdb==2.0.1
      - huggingface_hub==2.8.0
      - Jinja2==3.1.6
      - msgspec==0.23.0
      - numpy==2.4.6
      - pandas==3.1.2
      - peft==0.22.0
      - polars==2.2.0
      - psutil==7.2.2
      - psycopg==3.3.11
      - psycopg-binary==3.3.11
      - pyarrow==27.0.0
      - pydantic==2.14.4
      - Pygments==2.21.1
      - python-calamine==0.11.0
      - PyYAML==6.0.5
      - RapidFuzz==4.0.1
      - rich==15.0.0
      - safetensors==0.8.0
      - snakemake==9.27.2
      - sqlglot==30.41.0
      - tokenizers==0.23.3
      - torch==2.13.0
      - transformers==5.27.1
      - trl==1.20.0
      - typer==0.29.5
      - webencodings==0.6.1
