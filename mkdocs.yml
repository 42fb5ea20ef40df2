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
  - docs/concepts.md
  - docs/tutorial.md
  - docs/tutorial-cpp.md
  - docs/library.md
  - docs/how-to.md
  - docs/accelerate.md
  - docs/operators.md
  - docs/gradients.md
  - docs/shapes.md
  - docs/compilers.md
  - docs/kit.md
  - docs/table.md
  - docs/differences.md
  - docs/checker.md
  - docs/install.md
  - docs/troubleshooting.md
  - docs/reference.md
  - docs/support.md
  - docs/benchmarks.md
  - CONTRIBUTING.md
  - docs/architecture.md
  - docs/releasing.md
  - CHANGELOG.md
