site_name: postbayes
site_description: Post-Bayesian inference for the models that you already have
theme:
  features: [content.code.copy, navigation.sections, navigation.footer]
  font: false
nav:
  - index.md
  - tutorial.md
  - choosing.md
  - Methods:
      - updates.md
      - learning-rates.md
      - designs.md
      - fixed-effects.md
      - mixed-models.md
      - checks.md
      - bootstrap.md
      - martingale.md
      - variational.md
      - particles.md
      - certificates.md
      - likelihood-free.md
      - streams.md
  - Models and data:
      - models.md
      - formulas.md
      - smooths.md
      - ratings.md
      - zeros.md
      - survival.md
      - tables.md
      - pymc.md
      - networks.md
      - gaussian-processes.md
      - large-data.md
      - combinations.md
  - Results:
      - results.md
      - plots-and-reports.md
      - saved-fits.md
  - Reference:
      - command-line.md
      - symbols.md
      - performance.md
      - api.md
      - extending.md
      - development.md
plugins:
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
            heading_level: 3
extra_javascript:
  - https://cdnjs.cloudflare.com/ajax/libs/mathjax/3.2.2/es5/tex-chtml.min.js
markdown_extensions:
  - tables
  - pymdownx.arithmatex:
      generic: true
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
