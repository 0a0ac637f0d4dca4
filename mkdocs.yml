site_name: lightning_dp
site_description: Data-parallel training strategies for PyTorch Lightning
strict: true
use_directory_urls: false  # so that site/ can be read from disk
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/hooks.py]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]

markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: ["docs/hooks.py:RuntimeDocstrings"]
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            # A class shows only the members that the page names, which leaves out Lightning's hooks.
            members: [__init__]
            inherited_members: true
            merge_init_into_class: true
            heading_level: 3
            separate_signature: true
            line_length: 88
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            show_attribute_values: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Fine-tune a language model: finetuning.md
  - Examples: examples.md
  - Moving from Lightning's strategies: migrating.md
  - Strategies:
      - DDP and ZeRO: strategies.md
      - ZeRO-3 and offload: zero3.md
      - FSDP2: fsdp2.md
      - Pipeline parallelism: pipeline.md
      - Compression: compression.md
      - DiLoCo: diloco.md
      - Elastic DiLoCo: elastic.md
      - Asynchronous training: async.md
  - Training code:
      - Checkpoints: checkpoints.md
      - Quantised base weights: quantised.md
      - Reading and writing weights: weights.md
      - Uneven data and logging: uneven.md
      - Large batches: large-batches.md
      - Compatibility: compatibility.md
  - Running jobs:
      - Planning a run: planning.md
      - Measuring scaling: scaling.md
      - Faults and preemption: faults.md
      - Launching replicas: launch.md
      - GPUs and large jobs: gpu.md
  - Reference:
      - Python API: reference/api.md
      - Commands: reference/commands.md
      - Benchmarks: benchmarks.md
      - Architecture: architecture.md
