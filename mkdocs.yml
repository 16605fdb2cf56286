site_name: fedtail
site_description: Federated learning on long-tailed data
site_dir: build/site

nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - Your data: data.md
  - Choosing a method: methods.md
  - Judging a model: judging.md
  - Using a model: using.md
  - Real sites: sites.md
  - Privacy: privacy.md
  - Research: research.md
  - Results: results.md
  - Architecture: architecture.md
  - Reference:
      - reference/commands.md
      - reference/options.md
      - reference/methods.md
      - reference/statistics.md
      - reference/files.md
      - reference/python.md

exclude_docs: /generate/

# With --strict, each of these warnings fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # The reader's own fonts, so that none is fetched.
  palette:
    primary: blue grey
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - search.highlight
extra_css:
  - site.css

plugins:
  - search:
      # Also split at punctuation, so that `sheet` finds `data.sheet=NAME`.
      separator: '[\s\-.=,:()]+'

markdown_extensions:
  - toc:
      permalink: true
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format
