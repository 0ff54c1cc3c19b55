site_name: jaxchaos
site_description: Reinforcement learning for the control of chaotic systems, in JAX
use_directory_urls: false # The built site opens from the file system, without a server.
exclude_docs: /hooks/
watch: [jaxchaos, notebooks, CHANGELOG.md]

theme:
  name: material
  font: false # Web fonts would need the network.
  features: [content.code.copy, navigation.footer, navigation.tabs]

# With --strict, each of these warnings fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.details
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

hooks: [docs/hooks/repository_files.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/hooks/component_signatures.py]
            docstring_style: google
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
            docstring_section_style: table
            filters: ["!^_", "!^validate$"]
            # The public methods that internal base classes define.
            inherited_members: [distance, inner_action, on_target, target]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/getting-started.md
      - tutorials/notebooks.md
  - How-to guides:
      - how-to/training.md
      - how-to/environments.md
      - how-to/flows.md
      - how-to/goals.md
      - how-to/lyapunov.md
      - how-to/identification.md
      - how-to/sweeps.md
      - how-to/searches.md
      - how-to/analysis.md
      - how-to/reservoirs.md
      - how-to/outside-jax.md
      - how-to/extending.md
  - Reference:
      - API:
          - reference/api/index.md
          - reference/api/training.md
          - reference/api/agents.md
          - reference/api/reservoirs.md
          - reference/api/environments.md
          - reference/api/control.md
          - reference/api/identification.md
          - reference/api/sweeps.md
          - reference/api/analysis.md
          - reference/api/plot.md
          - reference/api/interfaces.md
      - reference/command.md
      - reference/formats.md
      - reference/glossary.md
      - changelog.md
  - Explanation:
      - explanation/reservoir-agents.md
      - explanation/least-squares.md
      - explanation/actor-critic.md
      - explanation/lyapunov.md
      - explanation/identification.md
      - explanation/architecture.md
      - explanation/contributing.md
  - Results:
      - results/control.md
      - results/league.md
      - results/least-squares.md
      - results/self-tuning.md
      - results/ablations.md
      - results/reservoir-paper.md
      - results/edge-of-chaos.md
      - results/self-adjusting-paper.md
      - results/lyapunov.md
      - results/forecasting.md
      - results/identification.md
      - results/speed.md
