# tools/docs.py fills docs_dir with the pages and all that they link to.
site_name: torch_dlpack_ext
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false # it would come from another host
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - README.md
  - Getting started:
      - docs/install.md
      - docs/tutorial.md
      - docs/concepts.md
  - Faster calls:
      - docs/table.md
      - docs/accelerate.md
      - docs/triton.md
  - Your own operators:
      - docs/operators.md
      - docs/gradients.md
      - docs/shapes.md
      - docs/compilers.md
  - Kernels in C++:
      - docs/tutorial-cpp.md
      - docs/kit.md
      - docs/library.md
  - Reference:
      - docs/reference.md
      - docs/checker.md
      - docs/support.md
      - docs/benchmarks.md
      - CHANGELOG.md
  - Development:
      - CONTRIBUTING.md
      - docs/architecture.md
      - docs/releasing.md
