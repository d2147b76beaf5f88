site_name: jaxdrift
docs_dir: ../docs
site_dir: ../build/site
use_directory_urls: false
hooks: [site_hooks.py]

nav:
  - Home: index.md
  - tutorial.md
  - Games: [game.md, own.md, terms.md, symmetric.md, any-dimension.md, playing.md, online.md, design.md]
  - Solving: [solvers.md, accuracy.md, sweeps.md, gpu.md, command-line.md]
  - Learners: [boosting.md, training.md, majority.md]
  - Reference: [numerics.md, performance.md, limits.md, glossary.md, paper.md, api.md, code.md, CHANGELOG.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, search.highlight]

markdown_extensions:
  - pymdownx.arithmatex: { generic: true }
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [..]
          options:
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            docstring_section_style: list
            filters: ["!^_"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
