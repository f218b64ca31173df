"""The places where transformers' own class calls our kernels.

`install` puts a hook into a view of the model. Where layers need a cache, `survey` first puts a
stand-in there, which notes what each needs when the view runs one token.
"""
