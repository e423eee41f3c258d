site_name: limpet
strict: true
use_directory_urls: false
exclude_docs: /generate/
hooks: [docs/generate/hooks.py]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  palette: { primary: teal }
  features: [navigation.sections, content.code.copy, search.highlight]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: ["docs/generate/hooks.py:Examples"]
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

markdown_extensions:
  - tables
  - toc: { permalink: true }
  - pymdownx.highlight
  - pymdownx.superfences

nav:
  - Home: index.md
  - Start:
      - choosing.md
      - Fine-tuning under a limit: tutorial-fine-tuning.md
      - A sequence of tasks: tutorial-tasks.md
  - Guides:
      - recipes.md
      - commands.md
      - trainers.md
      - kinds.md
      - other-models.md
      - own-loop.md
      - compare.md
      - repair.md
      - sharding.md
      - merging.md
      - unusual-models.md
      - other-libraries.md
      - pitfalls.md
      - Extending: extending.md
  - The lab:
      - Runs: lab.md
      - sweeps.md
      - own-data.md
      - extending-the-lab.md
  - Measured:
      - language-model.md
      - results.md
      - speed.md
  - Reference:
      - api.md
      - methods.md
      - formats.md
      - upgrading.md
      - architecture.md
      - Per-example gradients: gradients.md
