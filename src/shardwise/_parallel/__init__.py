"""Ways to run a whole model in parallel: placing its parameters, pipelines, recomputation and per-rank code."""
