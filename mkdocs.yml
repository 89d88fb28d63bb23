# The manual as a site. `make site` builds it.
site_name: tfloop
site_description: A compiled, distributed TensorFlow training loop for audio classifiers
site_dir: build/site
use_directory_urls: false  # So that the pages also open from a disk, without a server.

# Any warning fails the build, and each of these faults is a warning.
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

exclude_docs: |
  *.py
  __pycache__/

theme:
  name: material
  font: false  # Web fonts would come from another host.
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css:
  - site.css

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

hooks:
  - docs/site_api.py
  - docs/site_repository.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            annotations_path: source
            docstring_style: google
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
            extensions:
              - docs/site_docstrings.py
            heading_level: 1
            line_length: 88
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - glossary.md
  - Data:
      - prepare.md
      - data.md
      - Labels: labels.md
  - Training:
      - Audio: audio.md
      - Noise: noise.md
      - pretrained.md
      - Teachers: teachers.md
      - Detection: detection.md
      - Runs: runs.md
      - Tracking: tracking.md
  - Evaluation:
      - Results: results.md
      - On a device: devices.md
      - Experiments: experiments.md
      - Ensembles: ensembles.md
      - Wrong labels: wrong_labels.md
      - metrics.md
  - Scaling up:
      - Replicas: replicas.md
      - gpus.md
      - clusters.md
      - storage.md
      - performance.md
  - Python:
      - python.md
      - Porting a loop: porting.md
      # docs/site_api.py adds a page for each public class and function here.
      - API reference:
          - Overview: api.md
  - Commands:
      - flags.md
      - flagfiles.md
  - Development:
      - contributing.md
      - architecture.md
