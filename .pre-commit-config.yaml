# `make hooks` installs these. They use the project's own environment, so they check what CI checks.
repos:
  - repo: local
    hooks:
      - id: lint
        name: make lint
        entry: make lint
        language: system
        pass_filenames: false
        files: \.py$|^(pyproject\.toml|setup\.cfg)$
      - id: site
        name: make site
        entry: make site
        language: system
        pass_filenames: false
        files: \.md$|^docs/|^mkdocs\.yml$|^tests/surface\.txt$
