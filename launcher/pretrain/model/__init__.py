"""Building a model, loading its weights, and the kernels that run it.

Any causal language model of transformers trains with no code here: the probe finds out how it can be run. A family
that is initialised or optimised in a way of its own gets a `ModelRecipe`, as in fm9g.py, and a line in
`build.recipe_for`.
"""
