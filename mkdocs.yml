site_name: strategy_utils
site_description: One Keras training script for every tf.distribute strategy.
site_dir: .build/site
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # Or each page would call Google's servers.
  features: [navigation.sections, navigation.footer, content.code.copy]

hooks: [tools/site_pages.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: ["tools/site_pages.py:FencedDoctests"]
            heading_level: 3
            members: false
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            docstring_section_style: list

markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight
  - toc:
      permalink: true

nav:
  - Start:
      - Overview: index.md
      - quick-start.md
      - migration.md
  - Tasks:
      - Feed the workers: input.md
      - Resume, and load a checkpoint: faults.md
      - Train a batch that does not fit: micro-batches.md
      - Distribute your own loop: loops.md
      - Tune, fine-tune and track: recipes.md
      - Run a local cluster: launch.md
      - Work in a notebook: notebooks.md
      - Run on a scheduler: clusters.md
      - Train large tables: embeddings.md
      - Train a ranker: ranking.md
      - Choose a strategy: choosing.md
      - Check a machine: doctor.md
      - troubleshooting.md
  - Explanations:
      - The same model: same-model.md
      - How fit differs from stock: fit.md
      - checkpoints.md
      - benchmarks.md
  - Reference:
      - api.md
      - flags.md
      - data-formats.md
      - changelog.md
      - contributing.md
