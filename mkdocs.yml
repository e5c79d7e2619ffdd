site_name: torchmc
theme: readthedocs
validation:
  anchors: warn
  omitted_files: warn
nav:
  - Home: index.md
  - Start:
      - Defining targets: targets.md
      - From the prior: infer.md
      - Worked examples: examples.md
      - Benchmarks: benchmarks.md
  - Models:
      - Priors: priors.md
      - PEtab models: petab.md
      - Simulators with no likelihood: no-likelihood.md
      - Fields: fields.md
      - Hierarchies: hierarchies.md
      - Derivatives: derivatives.md
      - External programs and servers: external.md
      - Pyro: pyro.md
      - Other libraries: frameworks.md
  - Results:
      - After the run: analysis.md
      - Fit, status and reports: explain.md
      - Plots: plots.md
  - Slow models:
      - The archive of evaluations: archive.md
      - Long runs: long-runs.md
      - Workers and clusters: cluster.md
  - Methods:
      - The method of infer: method.md
      - MCMC runs: results.md
      - Kernel HMC: kernel-hmc.md
      - Other kernels: samplers.md
      - SMC and evidence: smc.md
  - Reference:
      - API reference: api.md
      - File formats: formats.md
      - Compilation and CUDA: gpu.md
      - Score matching and Kameleon: surrogates.md
      - GP classification: gp.md
      - Optimisation and integration: optimization.md
      - Published experiments: published.md
      - Contributing: contributing.md
markdown_extensions:
  - tables
  - pymdownx.superfences
  - pymdownx.arithmatex:
      generic: true
extra_javascript:
  - https://cdnjs.cloudflare.com/ajax/libs/mathjax/3.2.2/es5/tex-chtml.js
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            filters: ["!^_"]
            docstring_options:
              warn_missing_types: false
