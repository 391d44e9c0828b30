site_name: outsan
theme: readthedocs
nav:
  - index.md
  - outputs.md
  - caches.md
  - trainer.md
  - predictions.md
  - collecting.md
  - gate.md
  - rehearse.md
  - findings.md
  - matrix.md
  - drift.md
  - libraries.md
  - testing.md
  - support.md
  - performance.md
  - formats.md
  - api.md
  - compatibility.md
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            separate_signature: true
            show_root_heading: true
            show_source: false
