"""Jobs that ask a model: `predict`, `label` with its teachers, and a look at what a model reads."""
