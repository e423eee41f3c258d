# Read by Zensical. `make docs` prepares the pages first.
site_name: limpet
docs_dir: build/docs
use_directory_urls: false
extra_css: [site.css]
validation: { invalid_links: true, invalid_link_anchors: true }

theme:
  font: false
  features: [navigation.sections, content.code.copy, search.highlight]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: ["docs/generate/pages.py:Examples"]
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
  - Start: [choosing.md, tutorial-fine-tuning.md, tutorial-tasks.md]
  - Commands: [commands.md, compare.md, repair.md, merging.md]
  - Training under a limit: [trainers.md, lightning.md, own-loop.md, kinds.md, other-models.md]
  - Penalties: [recipes.md, unusual-models.md, pitfalls.md, other-libraries.md, extending.md]
  - Distributed training: [processes.md, sharding.md]
  - The lab: [lab.md, sweeps.md, own-data.md, own-models.md, extending-the-lab.md]
  - Measured: [language-model.md, cost.md, results.md, speed.md]
  - Reference: [api.md, methods.md, formats.md, upgrading.md, architecture.md, gradients.md]
