site_name: Shardwise
site_description: Train neural networks across MPI ranks
site_dir: build/site
use_directory_urls: false  # so that the built pages also open from disk
exclude_docs: hooks/
watch: [src, core, dist, kernels, plugins]

nav:
  - Start:
      - index.md
      - tutorial.md
      - finetuning.md
      - concepts.md
      - migrating.md
  - Guides:
      - models.md
      - parallelism.md
      - attention.md
      - moe.md
      - optimizers.md
      - speed.md
      - dgc.md
      - checkpoints.md
      - scripts.md
      - debugging.md
      - failures.md
      - cluster.md
      - planning.md
      - cuda.md
  - Extending:
      - plugins.md
      - plugin-reference.md
  - Reference:
      - api.md
      - api/shardwise.md
      - api/tensor.md
      - api/nn.md
      - api/functional.md
      - api/optim.md
      - api/models.md
      - api/scripting.md
      - api/testing.md
      - api/core.md
      - api/dist.md
      - api/kernels.md
      - ops.md
      - op-reference.md
      - glossary.md
  - Internals:
      - architecture.md
      - internals.md
      - performance.md

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # it would be fetched from another host
  features: [content.code.copy, navigation.footer, navigation.sections, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

# Only extensions that add no syntax, so that the pages read the same on GitHub.
markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true

hooks: [docs/hooks/op_reference.py]

plugins:
  - search
  - autorefs:
      resolve_closest: true
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false
            extensions: [docs/hooks/runtime_docstrings.py]
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false  # a class's docstring describes its constructor's
            docstring_section_style: list
            filters: ["!^_"]
            group_by_category: false
            line_length: 88
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
