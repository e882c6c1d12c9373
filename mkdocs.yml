site_name: warpfit
site_description: Tensor and matrix learning on its own GPU kernels
use_directory_urls: false # so that the pages open from the disk, with no server
hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: |
  /examples/
  /LICENSE.md
watch: [README.md, CONTRIBUTING.md, src]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # no web fonts
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.magiclink
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_section_style: list
            extensions: [docs/griffe_extension.py]
            filters: ["!^_"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - Home: index.md
      - Tutorial: tutorial.md
      - Fluorescence spectra: fluorescence.md
      - Coming from TensorLy or scikit-learn: switching.md
  - Guides:
      - Tensors and matrices:
          - cp.md
          - counts.md
          - constraints.md
          - parafac2.md
          - tucker.md
          - nmf.md
          - rank.md
          - diagnostics.md
          - genes.md
          - programs.md
      - Data, files and machines:
          - data.md
          - large.md
          - files.md
          - command.md
          - platforms.md
      - Networks and other estimators:
          - networks.md
          - pretraining.md
          - mbp.md
          - layers.md
          - compression.md
          - nes.md
          - distances.md
      - Products:
          - products.md
          - matrices.md
          - linalg.md
          - sparse.md
  - Reference:
      - reference/index.md
      - reference/cp.md
      - reference/constraints.md
      - reference/parafac2.md
      - reference/tucker.md
      - reference/nmf.md
      - reference/analysis.md
      - reference/networks.md
      - reference/pretraining.md
      - reference/mbp.md
      - reference/nn.md
      - reference/distances.md
      - reference/products.md
      - reference/linalg.md
      - reference/files.md
      - reference/plot.md
      - reference/command.md
  - Performance: performance.md
  - Development:
      - architecture.md
      - CONTRIBUTING.md
