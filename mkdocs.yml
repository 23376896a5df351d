site_name: torchdensity
site_dir: build/manual
strict: true
theme:
  name: readthedocs
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: { warnings: false }
            filters: ["!^_", "^__init__$"]
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - tutorial.md
  - Jobs: [outliers.md, posteriors.md, maps.md, prediction.md, segmentation.md, training.md]
  - Topics:
      - choosing.md
      - questions.md
      - neighbors.md
      - mean-shift.md
      - histograms.md
      - information.md
      - pictures.md
      - batch-scoring.md
      - inputs.md
      - migrating.md
  - Look-up: [api.md, reference.md, architecture.md]
  - Performance:
      - performance.md
      - performance/quality.md
      - performance/large.md
      - performance/prediction.md
      - performance/neighbors.md
      - performance/clustering.md
      - performance/training.md
      - performance/histograms.md
      - performance/command.md
      - performance/pictures.md
      - performance/gpu.md
