site_name: tfper
site_dir: build/manual
theme: readthedocs
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_", "!^(data_spec|batch_size|max_length|capacity)$"]
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - install.md
  - tutorial.md
  - Guides:
      - drawing.md
      - sources.md
      - episodes.md
      - data.md
      - actors.md
      - tf_agents.md
      - traps.md
      - subclasses.md
      - schedules.md
      - kernels.md
      - keras.md
      - options.md
      - recipes.md
      - devices.md
      - replicas.md
      - examples.md
      - results.md
  - api.md
  - Background: [guarantees.md, performance.md, comparison.md]
  - Contributing: [architecture.md, development.md]
